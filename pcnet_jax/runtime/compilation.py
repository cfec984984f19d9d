"""JAX's persistent compilation cache, with which a second run starts in seconds."""

import contextlib
import re
import warnings
from pathlib import Path
from typing import Any

import jax

from pcnet_jax.storage import files

_CACHE_ERROR_PATTERN = re.compile(r"Error \w+ persistent compilation cache entry for '(?P<program>[\w.-]+)'")


def enable_compilation_cache() -> None:
    """Caches compiled programs on disk. JAX has one cache per process, so a directory that the user set is kept."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        directory = files.get_cache_directory("compiled")
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
        _install_corrupt_entry_handler(directory)


def _install_corrupt_entry_handler(directory: Path) -> None:
    """Deletes a cache entry when JAX warns about it. JAX never replaces one that a kill or a full disk truncated."""
    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if match := _CACHE_ERROR_PATTERN.match(str(message)):
            for entry in directory.glob(f"{match['program']}-*"):
                with contextlib.suppress(OSError):
                    entry.unlink()
        else:
            show_warning(message, *args, **kwargs)

    warnings.showwarning = handle_warning  # type: ignore[assignment]
