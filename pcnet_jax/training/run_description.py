"""The contents of a work directory's run.json."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pcnet_jax.migrations import work_directories
from pcnet_jax.storage.versions import check_format_version

FORMAT_VERSION = 1


class ConfigOrigin(NamedTuple):
    """Records how a config was made, to distinguish the user's changes from changes of the package's defaults.

    Attributes:
        recipe: the name of a built-in recipe, or the content hash of a recipe file.
        overridden_keys: the dotted keys that the command line set.
        defaults_fingerprint: covers the package's default config, model options and built-in recipes.
    """

    recipe: str
    overridden_keys: Sequence[str]
    defaults_fingerprint: str

    def to_json(self) -> dict[str, Any]:
        return {"recipe": self.recipe, "overridden": self.overridden_keys, "defaults": self.defaults_fingerprint}

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "ConfigOrigin":
        return cls(document["recipe"], document["overridden"], document["defaults"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunDescription:
    """Everything but the checkpoints that is needed to resume or export a run.

    Attributes:
        config: the config as stored. Pass it through `migrate_config` before reading keys that may be missing.
        origin: how the config was made, or None if the run did not record it.
        backbone_checksum: the checksum of the backbone's pretrained weights.
        data_fingerprints: each dataset's `DatasetSplit.fingerprint`, or None if the run did not record them.
        trained_classes: the base classes, including those of the model that the run started from.
        trained_images: for a supervised model, the content hashes of its training and validation images.
    """

    config: Mapping[str, Any]
    origin: ConfigOrigin | None
    backbone_checksum: str
    data_fingerprints: list[str] | None
    trained_classes: Sequence[str]
    trained_images: Sequence[str]

    def to_json(self) -> dict[str, Any]:
        document = {
            "format_version": FORMAT_VERSION,
            "backbone_checksum": self.backbone_checksum,
            "trained_classes": self.trained_classes,
            "config": self.config,
            "origin": self.origin.to_json() if self.origin else None,
            "data": self.data_fingerprints,
        }
        if self.trained_images:
            document["trained_images"] = self.trained_images
        return document

    @classmethod
    def from_json(cls, document: Mapping[str, Any], workdir: object) -> "RunDescription":
        """Parses a run.json of any supported version. `workdir` is for the error message."""
        check_format_version(workdir, document.get("format_version"), FORMAT_VERSION)
        document = work_directories.migrate_run_description(document)
        return cls(
            config=document["config"],
            origin=ConfigOrigin.from_json(document["origin"]) if document["origin"] else None,
            backbone_checksum=document["backbone_checksum"],
            data_fingerprints=document["data"],
            trained_classes=document["trained_classes"],
            trained_images=document["trained_images"],
        )
