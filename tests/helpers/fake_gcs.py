"""A fake Cloud Storage server on the loopback address. It stores whole objects, and cannot append, copy or rename."""

import base64
import contextlib
import hashlib
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

_DATE = "2020-01-01T00:00:00.000Z"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def _handle_request(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, content, headers = self._build_response(url.path, dict(parse_qsl(url.query)), body)
        if status >= 400:
            content = {"error": {"code": status, "message": self.path}}
        if isinstance(content, dict):
            content, headers = json.dumps(content).encode(), headers | {"Content-Type": "application/json"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = _handle_request

    def _build_response(self, path, query, body):
        objects = self.server.objects
        match = re.fullmatch(r"(?:/upload|/download)?/storage/v1/b/bucket(/o)?/?([^/]*)", path)
        if not match:
            return 404, None, {}
        if not match[1]:
            return 200, {"kind": "storage#bucket", "name": "bucket"}, {}
        name = unquote(match[2]) or query.get("name", "")
        if query.get("uploadType") == "resumable":
            location = f"http://{self.headers['Host']}{path}?name={json.loads(body)['name']}"
            return 200, {}, {"Location": location}
        if query.get("uploadType") == "multipart":
            _, description, data = body.split(b"--==0==")[:3]
            name, body = json.loads(description.partition(b"\n\n")[2])["name"], data.partition(b"\n\n")[2][:-1]
        generation = objects.get(name, ("0",))[0]
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, None, {}
        if self.command in ("POST", "PUT"):
            objects[name] = str(next(self.server.generations)), body
            return 200, self._describe_object(name), {}
        if not name:
            return 200, self._list_objects(query), {}
        if name not in objects:
            return 404, None, {}
        if self.command == "DELETE":
            del objects[name]
            return 204, b"", {}
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}
        if query.get("alt") == "media":
            return self._download_object(*objects[name])
        return 200, self._describe_object(name), {}

    def _download_object(self, generation, content):
        headers = {"x-goog-generation": generation, "x-goog-metageneration": "1"}
        if not (byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, headers
        first, last = int(byte_range[1]), min(int(byte_range[2] or len(content)), len(content) - 1)
        return 206, content[first : last + 1], headers | {"Content-Range": f"bytes {first}-{last}/{len(content)}"}

    def _describe_object(self, name):
        generation, content = self.server.objects[name]
        checksum = base64.b64encode(hashlib.md5(content).digest()).decode()
        constant_fields = {"kind": "storage#object", "bucket": "bucket", "timeCreated": _DATE, "updated": _DATE}
        return constant_fields | {
            "name": name,
            "size": str(len(content)),
            "generation": generation,
            "md5Hash": checksum,
        }

    def _list_objects(self, query):
        prefix, items, prefixes = query.get("prefix", ""), [], set()
        for name in sorted(name for name in self.server.objects if name.startswith(prefix)):
            first, slash, _ = name[len(prefix) :].partition("/")
            if slash and query.get("delimiter"):
                prefixes.add(f"{prefix}{first}/")
            elif query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff"):
                items.append(self._describe_object(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}


@contextlib.contextmanager
def serve_bucket():
    """Yields the objects of gs://bucket, as name → (generation, bytes), and the environment that redirects clients."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.objects, server.generations, server.lock = {}, itertools.count(1), threading.Lock()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        environment = {
            **dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://{address}"),
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address),
            "NO_GCE_CHECK": "true",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "FSSPEC_GCS_TOKEN": "anon",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            # This gRPC service has no fake. Without it, Orbax queries the bucket's type from the server above.
            "TEST_UNIMPORTABLE": "google.cloud.storage_control_v2",
        }
        try:
            yield server.objects, environment
        finally:
            server.shutdown()
