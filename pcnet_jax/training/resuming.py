"""Decides whether a command may resume the run in a work directory, and with which config.

A command whose config or data differs from the stored run's is refused. If the config differs only because the
package's defaults changed, the run resumes with its stored values.
"""

import json
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from etils import epath
from flax import traverse_util
from ml_collections import ConfigDict

from pcnet_jax import recipes
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.migrations import configs, work_directories
from pcnet_jax.models.backbones.base import convert_lists_to_tuples
from pcnet_jax.models.registry import MODELS, get_model_options
from pcnet_jax.storage.fingerprints import compute_stored_fingerprint
from pcnet_jax.training.dataset_splits import DatasetSplit
from pcnet_jax.training.run_description import ConfigOrigin, RunDescription
from pcnet_jax.training.work_directory import StoredRun

_log = logging.getLogger(__name__)

# Local paths, which may differ between the hosts of one run.
HOST_LOCAL_KEYS = frozenset({"data.root", "backbone.weights"})
# Keys that may change on resuming. They affect neither the model nor the episodes, or the data fingerprint covers them.
_MUTABLE_KEYS = HOST_LOCAL_KEYS | {
    "train.steps",
    "train.log_every",
    "train.checkpoint_every",
    "train.accumulate",
    "train.workers",
    "validation.every",
    "feature_cache_gb",
    "precision",
    "data.boxes",
}
# Keys that a supervised model infers from its data.
_INFERRED_KEYS = frozenset({"model.options.labels", "model.options.names", "model.options.window"})
# Keys that keep their stored values unless the command line sets them.
_PINNED_KEYS = frozenset({"data.fresh_augmentation", "data.unannotated", "data.split_version"})
_MAX_LISTED_KEYS = 20


def describe_origin(recipe: str, overridden_keys: Collection[str]) -> ConfigOrigin:
    """Returns the origin of the config that `recipe` and command-line overrides of these keys give in this release."""
    default_model_options = [get_model_options(model_class()) for model_class in MODELS.values()]
    defaults_fingerprint = compute_stored_fingerprint(
        recipes.base_config().to_dict(), default_model_options, recipes.read_built_in_hashes()
    )
    return ConfigOrigin(recipes.identify_recipe(recipe), sorted(overridden_keys), defaults_fingerprint)


def flatten_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config's values by dotted key, after a JSON round trip, so that tuples equal stored lists."""
    return traverse_util.flatten_dict(json.loads(json.dumps(config)), sep=".")


def _flatten_stored_config(stored_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a stored config's values by dotted key, with the defaults for keys that were added after it."""
    defaults = flatten_config(recipes.base_config().to_dict())
    # The default options are PCNet's, and do not apply to other models.
    defaults = {key: value for key, value in defaults.items() if ".options." not in key}
    return defaults | flatten_config(configs.migrate_config(stored_config))


def _select_keys_to_restore(differing_keys: set[str], stored_origin: ConfigOrigin, origin: ConfigOrigin) -> set[str]:
    """Returns the differing keys that the user did not change, for which the stored values apply."""
    overridden_keys = set(origin.overridden_keys)
    is_same_recipe = stored_origin.recipe == origin.recipe
    if is_same_recipe and stored_origin.defaults_fingerprint != origin.defaults_fingerprint:
        restored_keys = differing_keys - overridden_keys - set(stored_origin.overridden_keys)
    else:
        restored_keys = differing_keys & _INFERRED_KEYS
    pinned_keys = set(_PINNED_KEYS)
    if "image_size" in overridden_keys:  # `load_recipe` then derives inference_size from it.
        pinned_keys.add("inference_size")
    return restored_keys | (differing_keys & (pinned_keys - overridden_keys))


def _replace_values(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    """Returns a copy of `config` with new values by dotted key. A value of None removes its key."""
    flat_config = traverse_util.flatten_dict(config.to_dict(), sep=".", keep_empty_nodes=True)
    for key, value in convert_lists_to_tuples(values).items():
        if value is None:
            flat_config.pop(key, None)
        else:
            flat_config[key] = value
    return ConfigDict(traverse_util.unflatten_dict(flat_config, sep="."))


def reconcile_config(
    workdir: epath.Path, description: RunDescription, config: ConfigDict, origin: ConfigOrigin
) -> ConfigDict:
    """Returns the config with which a command resumes a stored run.

    Args:
        workdir: the work directory, for the error message.
        description: the stored run.
        config: the command's config, after `resolve_config`.
        origin: the origin of `config`.

    Raises:
        PcnetError: if the user changed a key that must stay constant during a run.
    """
    stored_values = _flatten_stored_config(description.config)
    requested_values = flatten_config(config.to_dict())
    all_keys = stored_values.keys() | requested_values.keys()
    differing_keys = {key for key in all_keys if stored_values.get(key) != requested_values.get(key)} - HOST_LOCAL_KEYS
    if description.data_fingerprints is not None:
        differing_keys.discard("data.path")  # `check_data_unchanged` compares the content, so the data may move.

    stored_origin = description.origin or ConfigOrigin.from_json(
        work_directories.infer_unrecorded_origin(description.config, config.to_dict(), origin.recipe, _MUTABLE_KEYS)
    )
    restored_keys = _select_keys_to_restore(differing_keys, stored_origin, origin)
    conflicting_keys = sorted(differing_keys - restored_keys - _MUTABLE_KEYS)
    if conflicting_keys:
        assignments = [f"{key}={stored_values.get(key)!r}" for key in conflicting_keys]
        raise PcnetError(
            f"{workdir} contains a run with another {format_truncated_list(conflicting_keys, _MAX_LISTED_KEYS)}; "
            f"restore {format_truncated_list(assignments, _MAX_LISTED_KEYS)}, or choose another --workdir."
        )
    changed_default_keys = sorted(restored_keys - _INFERRED_KEYS - _PINNED_KEYS)
    if changed_default_keys:
        _log.warning(
            "The run keeps its stored values of %s, which now differ in the recipe.",
            format_truncated_list(changed_default_keys, _MAX_LISTED_KEYS),
        )
    return _replace_values(config, {key: stored_values.get(key) for key in restored_keys})


def check_backbone_unchanged(workdir: epath.Path, description: RunDescription, backbone_checksum: str) -> None:
    """Raises `PcnetError` if the stored run was trained on other pretrained weights."""
    if backbone_checksum != description.backbone_checksum:
        raise PcnetError(
            f"{workdir} contains a run with another backbone.weights ({description.backbone_checksum[:19]}, not "
            f"{backbone_checksum[:19]}); restore them, or choose another --workdir."
        )


def check_data_unchanged(
    workdir: epath.Path, stored_run: StoredRun, splits: Sequence[DatasetSplit], total_steps: int
) -> None:
    """Raises `PcnetError` if the images or labels differ from those of the stored run."""
    stored_fingerprints = stored_run.description.data_fingerprints
    if stored_fingerprints is None:
        paths = (path for split in splits if not split.dataset.is_synthetic for path in split.dataset.list_files())
        is_finished = stored_run.resume_step >= total_steps
        has_changed = work_directories.has_unrecorded_data_changed(paths, stored_run.description_mtime, is_finished)
    else:
        has_changed = stored_fingerprints != [split.fingerprint for split in splits]
    if has_changed:
        raise PcnetError(
            f"The images or labels have changed since the run in {workdir} started. To train on the current data, "
            "choose another --workdir."
        )
