"""Upgrades a work directory's run.json and start.json.

The first release recorded neither the origin of a run's config nor fingerprints of its data. For such runs, this module
also has the heuristics that replace those records.
"""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from pcnet_jax.migrations import configs

_MTIME_TOLERANCE_SECONDS = 2
# The default model's recipes named "similarity" in the first release, and name "contrast" now.
_SUCCESSOR_MODEL_NAMES = {"similarity": "contrast"}


def migrate_run_description(description: Mapping[str, Any]) -> dict[str, Any]:
    """Renames the overridden keys in run.json, and fills in missing entries. An unrecorded origin or data is None.

    The config stays as stored, because an export's fingerprint covers its model options.
    """
    migrated = {"trained_images": [], "origin": None, "data": None, **description}
    if origin := description.get("origin"):
        migrated["origin"] = {**origin, "overridden": [configs.migrate_key(key) for key in origin["overridden"]]}
    return migrated


def migrate_warm_start_scores(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in the image count and the detection errors of a start.json that has only the mIoU."""
    return {"photos": 0, "errors": None, **scores}


def infer_unrecorded_origin(
    stored_config: Mapping[str, Any], requested_config: Mapping[str, Any], recipe: str, mutable_keys: Collection[str]
) -> dict[str, Any]:
    """Returns the presumed `origin` entry of a run that has none.

    The run is presumed to come from the current command's recipe if it has the same model and `init_from`.

    Args:
        stored_config: the run's config.
        requested_config: the config of the command that resumes it.
        recipe: that command's recipe, as `recipes.identify_recipe` names it.
        mutable_keys: the keys that may change when a run resumes.
    """
    stored_model_name = stored_config["model"]["name"]
    compatible_model_names = (stored_model_name, _SUCCESSOR_MODEL_NAMES.get(stored_model_name))
    has_same_model = requested_config["model"]["name"] in compatible_model_names
    has_same_warm_start = requested_config["init_from"] == stored_config.get("init_from", "")
    is_same_recipe = has_same_model and has_same_warm_start
    # A user's recipe file may have been edited since, for example to train for longer, so its mutable keys apply.
    overridden_keys = sorted(mutable_keys) if recipe.startswith("file ") else []
    return {"recipe": recipe if is_same_recipe else "", "overridden": overridden_keys, "defaults": ""}


def has_unrecorded_data_changed(data_paths: Iterable[Path], description_mtime: float, is_finished: bool) -> bool:
    """Returns whether a run without data fingerprints is finished and has a data file newer than its run.json."""
    if not is_finished:
        return False
    return any(path.stat().st_mtime > description_mtime + _MTIME_TOLERANCE_SECONDS for path in data_paths)
