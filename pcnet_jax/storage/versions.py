"""The version check that all stored formats share."""

from typing import Any

from pcnet_jax.errors import PcnetError


def check_format_version(path: object, version: Any, current_version: int) -> None:
    """Raises `PcnetError` unless `version`, which was read from `path`, is from 1 to `current_version`."""
    if version not in range(1, current_version + 1):
        raise PcnetError(
            f"{path} has format version {version}, and this release reads up to version {current_version}; "
            "upgrade pcnet-jax."
        )
