"""Upgrades the config in an export or a work directory, so that it means the same in every release."""

from collections.abc import Mapping
from typing import Any

RENAMED_TILING_KEYS = {
    "small": "small_object_size",
    "enlarged": "target_object_size",
    "thin": "thin_object_thickness",
    "thickened": "target_object_thickness",
    "smallest_tile": "min_tile_size",
    "overlap": "overlap_ratio",
    "widest": "max_aspect_ratio",
    "untrusted_border": "border_ratio",
    "tile_penalty": "tile_count_penalty",
    "fine": "refinement_max_thickness",
    "finer": "upscale_max_thickness",
    "larger": "upscale_factor",
    "look_margin": "refinement_context_factor",
    "closest_look": "refinement_min_side_ratio",
    "widest_look": "refinement_max_area_ratio",
    "look_weight": "refinement_blend_weight",
    "look_above": "refinement_logit_threshold",
    "close_ups": "close_up_max_objects",
}

# The tables below give the value of each key that a stored config lacks. They record released behavior, not the
# defaults: a new key or option is added with the value that keeps the previous behavior, and no value ever changes.
_MODEL_OPTIONS: dict[str, dict[str, Any]] = {
    "pcnet": {
        "heads": 8,
        "cue_width": 16,
        "prototype_width": 64,
        "fusion_width": 128,
        "temperature": 0.5,
        "distillation_weight": 1.0,
        "bce_weight": 1.0,
        "use_prototypes": True,
        "masked_features": False,
        "weigh_by_area": False,
        "standardise_cues": False,
        "jaccard_weight": 0.0,
    },
    "similarity": {
        "width": 64,
        "pixel_bias": 0.0,
        "presence_bias": 0.0,
        "presence_slope": 2.0,
        "match_temperature": 0.035,
        "affinity_layers": (-1, 1),
        "affinity_temperatures": (0.12, 0.07),
        "ridge_layers": (1, -1),
        "ridge": 0.01,
        "solver_tolerance": 1e-3,
        "solver_steps": 30,
        "least_colour_variance": 0.02,
        "matting_radius": 1.5,
        "coarse_weight": 0.6,
        "presence_weight": 0.25,
    },
    "pspnet": {"blocks": (6, 3), "width": 256, "bins": (1, 2, 3, 6), "labels": (), "names": (), "window": None},
}
_MODEL_OPTIONS["contrast"] = _MODEL_OPTIONS["similarity"] | {
    "centred_layers": (0, -1),
    "absent_weight": 0.3,
    "jaccard_weight": 0.5,
}
# A backbone's other fields are fixed by its weights.
_BACKBONE_OPTIONS: dict[str, dict[str, Any]] = {
    name: {"layers": (6, 9, 11, 12)}
    for name in ("dinov2_small", "dinov2_base", "dinov2_small_registers", "dinov2_base_registers")
}
_TILING = {
    "small_object_size": 20.0,
    "target_object_size": 32.0,
    "thin_object_thickness": 3.5,
    "target_object_thickness": 7.0,
    "min_tile_size": 96,
    "max_tiles": 600,
    "overlap_ratio": 0.18,
    "max_aspect_ratio": 2.2,
    "crops_per_class": 3,
    "border_ratio": 0.04,
    "tile_count_penalty": 0.35,
    "refinement_max_thickness": 0.0,
    "upscale_max_thickness": 0.0,
    "upscale_factor": 1.0,
    "refinement_context_factor": 1.35,
    "refinement_min_side_ratio": 0.3,
    "refinement_max_area_ratio": 0.5,
    "refinement_blend_weight": 0.6,
    "refinement_logit_threshold": 0.0,
    "close_up_max_objects": 0,
}
_DATA = {"bands": [], "boxes": "outline", "fresh_augmentation": False, "unannotated": "negative", "split_version": 1}
_ADAPTATION = {"steps": 0, "learning_rate": 6e-4, "views": 3, "episodes": 40, "good_enough": 0.9}


def migrate_key(dotted_key: str) -> str:
    """Returns the current name of a stored config key, such as `tiling.overlap_ratio` for `tiling.overlap`."""
    group, _, name = dotted_key.partition(".")
    return f"tiling.{RENAMED_TILING_KEYS.get(name, name)}" if group == "tiling" else dotted_key


def migrate_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Renames outdated keys, and fills missing keys with the behavior of the release that wrote `config`."""
    tiling = {RENAMED_TILING_KEYS.get(key, key): value for key, value in config.get("tiling", {}).items()}
    return {
        **config,
        "model": _fill_options(config["model"], _MODEL_OPTIONS),
        "backbone": _fill_options(config["backbone"], _BACKBONE_OPTIONS),
        "tiling": {key: tiling.get(key, value) for key, value in _TILING.items()},
        "data": _DATA | config.get("data", {}),
        "train": {"workers": -1} | config.get("train", {}),
        "adaptation": _ADAPTATION | config.get("adaptation", {}),
    }


def _fill_options(network: Mapping[str, Any], options_by_name: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    return {**network, "options": options_by_name.get(network["name"], {}) | network["options"]}


def get_backbone_options(name: str, architecture: object) -> dict[str, Any]:
    """Returns the fields of `architecture` that a stored config records for the backbone called `name`."""
    return {key: getattr(architecture, key) for key in _BACKBONE_OPTIONS.get(name, ())}
