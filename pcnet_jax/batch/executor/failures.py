"""Confines an error to the file that caused it, so that the batch continues."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from pcnet_jax.errors import Cancelled, PcnetError
from pcnet_jax.storage import files

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def collect_failure(failures: list[str]) -> Iterator[None]:
    """Suppresses a `PcnetError` or `OSError`, and appends its message to `failures`. A full disk still ends the run."""
    try:
        yield
    except files.WriteError:
        raise
    except (PcnetError, OSError) as error:
        failures.append(str(error))


@contextlib.contextmanager
def wrap_unexpected_errors(path: Path) -> Iterator[None]:
    """Converts an unexpected exception into a `PcnetError` that names the input file `path`."""
    try:
        yield
    except (PcnetError, OSError, Cancelled):
        raise
    except Exception as error:
        _log.debug("Processing %s failed.", path, exc_info=True)
        raise PcnetError(f"{path} could not be processed ({type(error).__name__}: {error}).") from error
