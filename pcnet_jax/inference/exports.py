"""Reads and writes exported models: directories with Orbax parameters and JSON metadata."""

import dataclasses
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from pcnet_jax.errors import PcnetError
from pcnet_jax.migrations.configs import migrate_config
from pcnet_jax.models import registry
from pcnet_jax.models.backbones import loading
from pcnet_jax.models.backbones.base import Backbone
from pcnet_jax.models.base import Model, Params
from pcnet_jax.storage import arrays, files, fingerprints
from pcnet_jax.storage.versions import check_format_version

FORMAT_VERSION = 1
DEFAULT_MODEL_NAME = "default"
# The versions of the default model, newest first. Previous versions are shipped for the supports that they encoded.
SHIPPED_MODEL_NAMES = ("default-2", "default-1")
_SHIPPED_DIRECTORY = Path(__file__).parents[1] / "shipped"
_METADATA_FILE_NAME = "model.json"
_PARAMS_DIRECTORY_NAME = "params"
_BACKBONE_FILE_NAME = "backbone.safetensors"
_SAM_FILE_NAME = "sam.safetensors"


class ModelParts(NamedTuple):
    """An export's Flax module, the frozen part of the backbone that it uses, and its input size in pixels."""

    model: Model
    backbone: Backbone
    image_size: int


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Export:
    """A trained model as `pcnet export` stores it.

    Attributes:
        config: the training config exactly as stored. Read settings from `migrated_config`.
        params: the parameters of the head.
        backbone_checksum: identifies the weights of the backbone that it was trained on.
        trained_classes: the names of the classes in the training set.
        trained_images: the content hashes of a supervised model's training and validation images.
        step: the training step of `params`.
        bundled_backbone: the backbone's weights file, if the export includes it.
    """

    config: Mapping[str, Any]
    params: Params
    backbone_checksum: str
    trained_classes: Sequence[str]
    trained_images: Sequence[str] = ()
    step: int
    bundled_backbone: Path | None = None

    @property
    def migrated_config(self) -> dict[str, Any]:
        """`config` in the current schema."""
        return migrate_config(self.config)

    def build_model(self, backbone: Backbone, image_size: int | None = None) -> ModelParts:
        """Builds the module with the compute dtype of `backbone`. `image_size` overrides the config's input size."""
        config = self.migrated_config
        model = registry.build_model(config["model"]["name"], config["model"]["options"], backbone.architecture.dtype)
        if image_size is None:
            image_size = config["inference_size"] or config["image_size"]
        input_size = model.resolve_image_size(backbone.architecture, image_size)
        return ModelParts(model, model.get_frozen_backbone(backbone), input_size)

    def load_backbone(self, dtype: DTypeLike, weights: files.PathLike = "") -> Backbone:
        """Loads the backbone from `weights`, the bundle or the configured source, and verifies its checksum."""
        config = self.migrated_config["backbone"]
        source = str(weights or self.bundled_backbone or config["weights"])
        backbone = loading.load_backbone(config["name"], source, config["options"], dtype)
        if backbone.checksum != self.backbone_checksum:
            raise PcnetError(
                f"{backbone.source} is not the {config['name']} backbone that this model was trained on (its checksum "
                f"is {backbone.checksum[:19]}, expected {self.backbone_checksum[:19]}); pass that backbone with "
                "--backbone_weights."
            )
        return backbone

    def compute_model_fingerprint(self) -> str:
        """Returns a fingerprint of the weights and the model options.

        Saved supports depend on it, so it hashes the options as stored, which a migration does not change.
        """
        options = sorted(self.config["model"]["options"].items())
        leaves = (np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(self.params))
        return fingerprints.compute_stored_fingerprint(self.backbone_checksum, options, *leaves)


def write_export(
    export: Export, directory: Path, backbone: Backbone | None = None, sam: Backbone | None = None
) -> None:
    """Writes `export` atomically to a new or empty directory, bundling the weights files of `backbone` and `sam`."""
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise PcnetError(f"{directory} is not empty; export to a new directory, or remove it first.")
    metadata = {
        "format_version": FORMAT_VERSION,
        "backbone": {"name": export.config["backbone"]["name"], "checksum": export.backbone_checksum},
        "step": export.step,
        "trained_classes": list(export.trained_classes),
        "config": export.config,
    }
    if export.trained_images:
        metadata["trained_images"] = list(export.trained_images)
    with files.open_atomic_path(directory.absolute()) as temporary_directory:
        files.write_json(temporary_directory / _METADATA_FILE_NAME, metadata)
        arrays.save_tree(temporary_directory / _PARAMS_DIRECTORY_NAME, export.params)
        for file_name, network in ((_BACKBONE_FILE_NAME, backbone), (_SAM_FILE_NAME, sam)):
            if network:
                shutil.copyfile(loading.fetch_weights(network.source), temporary_directory / file_name)


def read_export(model: files.PathLike = DEFAULT_MODEL_NAME) -> Export:
    """Reads an export, given its directory or the name of a shipped model."""
    directory = _resolve_export_directory(model)
    metadata_path, backbone_path = directory / _METADATA_FILE_NAME, directory / _BACKBONE_FILE_NAME
    metadata = files.read_json(metadata_path)
    try:
        check_format_version(directory, metadata["format_version"], FORMAT_VERSION)
        return Export(
            config=metadata["config"],
            params=arrays.load_tree(directory / _PARAMS_DIRECTORY_NAME),
            backbone_checksum=metadata["backbone"]["checksum"],
            trained_classes=tuple(metadata["trained_classes"]),
            trained_images=tuple(metadata.get("trained_images", ())),
            step=metadata["step"],
            bundled_backbone=backbone_path if backbone_path.exists() else None,
        )
    except (KeyError, TypeError) as error:
        raise PcnetError(f"{metadata_path} does not describe a model ({error!r}); export it again.") from error


def find_bundled_sam(model: files.PathLike | None) -> Path | None:
    """Returns the path of the SAM weights in the export `model`, or None if it includes none."""
    if not model or model in (DEFAULT_MODEL_NAME, *SHIPPED_MODEL_NAMES):
        return None
    path = _resolve_export_directory(model) / _SAM_FILE_NAME
    return path if path.is_file() else None


def get_previous_model_names(model: files.PathLike) -> Sequence[str]:
    """Returns the shipped models whose saved supports `model` accepts. Only the default model has any."""
    return SHIPPED_MODEL_NAMES[1:] if model == DEFAULT_MODEL_NAME else ()


def _resolve_export_directory(model: files.PathLike) -> Path:
    name = SHIPPED_MODEL_NAMES[0] if model == DEFAULT_MODEL_NAME else model
    directory = _SHIPPED_DIRECTORY / name if name in SHIPPED_MODEL_NAMES else Path(model).expanduser()
    if not (directory / _METADATA_FILE_NAME).is_file():
        raise PcnetError(
            f"There is no model in {directory} (it lacks {_METADATA_FILE_NAME}); pass a directory written by "
            "`pcnet export`."
        )
    return directory
