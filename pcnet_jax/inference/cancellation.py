"""Cooperative cancellation of long calls. This module does not import JAX."""

from collections.abc import Callable

# Called between the steps of a long call, possibly from several threads. It may block to pause the call, or raise an
# exception to cancel it.
type CancellationToken = Callable[[], None]


def skip_cancellation_check() -> None:
    """Serves as the token of a call that is never paused or cancelled."""
