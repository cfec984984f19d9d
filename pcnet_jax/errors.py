"""The package's exceptions, and a helper for their messages."""

from collections.abc import Iterable


class PcnetError(ValueError):
    """Invalid input that the user can fix. The message is one line that names the cause and the fix."""


class Cancelled(Exception):
    """Raised by a cancellation token, between the steps of long-running work, to stop it."""


def format_truncated_list(items: Iterable[object], max_count: int = 5) -> str:
    """Joins the first `max_count` items for a message, as in "a, b and 3 more"."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix
