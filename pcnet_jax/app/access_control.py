"""Restricts the server to the holder of its link, against other local users and other sites in the same browser.

The link's first path segment is a secret token. A cookie would not do, because the browser would send it to every
other port on localhost too.
"""

import secrets
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_MAX_BODY_BYTES = 1_000_000
_ALLOWED_HOSTS = ("127.0.0.1", "localhost")  # on any port, because `ssh -L` may change it
_SECURITY_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'"),
    (b"referrer-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
]


def _check_request(scope: Scope, token: str) -> PlainTextResponse | None:
    """Returns the error response for a request with a wrong host, origin, token or size; or None if it is allowed."""
    headers = Headers(scope=scope)
    host = headers.get("host", "")
    expected_origin = f"http://{host}"
    if host.partition(":")[0] not in _ALLOWED_HOSTS or headers.get("origin", expected_origin) != expected_origin:
        return PlainTextResponse("This server accepts only same-origin requests to 127.0.0.1.", HTTPStatus.FORBIDDEN)

    request_token = scope["path"].removeprefix("/").partition("/")[0]
    if not secrets.compare_digest(request_token.encode(), token.encode()):
        message = "Open the link that `pcnet label` printed. It changes with every start."
        return PlainTextResponse(message, HTTPStatus.FORBIDDEN)

    content_length = headers.get("content-length", "" if scope["method"] == "POST" else "0")
    if not content_length.isdecimal() or int(content_length) > _MAX_BODY_BYTES or "transfer-encoding" in headers:
        message = f"The request must have a Content-Length of at most {_MAX_BODY_BYTES} bytes."
        return PlainTextResponse(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    return None


def add_access_control(app: ASGIApp, token: str, one_time_token: str) -> ASGIApp:
    """Wraps `app` in middleware that rejects unauthorised requests and adds security headers.

    Args:
        app: is served under `/TOKEN/`.
        token: the secret that every request's path must start with.
        one_time_token: `/ONE_TIME_TOKEN` redirects to `/TOKEN/`, once. It is passed to the browser in place of `token`,
            because every local user can read a process's command line.
    """
    is_redirect_used = False

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        nonlocal is_redirect_used

        async def send_with_headers(message: Message) -> None:
            if "headers" in message:
                message = {**message, "headers": [*message["headers"], *_SECURITY_HEADERS]}
            await send(message)

        handler: ASGIApp
        if scope["path"] == f"/{one_time_token}" and not is_redirect_used and not _check_request(scope, one_time_token):
            is_redirect_used = True
            handler = RedirectResponse(f"/{token}/")
        else:
            handler = _check_request(scope, token) or app
        await handler({**scope, "root_path": f"/{token}"}, receive, send_with_headers)

    return handle_request
