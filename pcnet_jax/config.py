"""The type and default of every config key. docs/config.md describes each key.

`recipes.base_config` converts `RunConfig()` to the `ConfigDict` that recipes edit. The defaults are the PCNet paper's
settings. A new key also needs an entry in `migrations.configs`, which says what stored configs without it mean.
"""

import dataclasses
from typing import Any

from pcnet_jax.errors import PcnetError


def check_minimum(key: str, value: float, minimum: float) -> None:
    """Raises `PcnetError` unless the `value` of config key `key` is at least `minimum`."""
    if not value >= minimum:
        raise PcnetError(f"{key} must be >= {minimum}, got {value}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TilingConfig:
    """Selects tiles, a larger input or a refinement pass for small and thin objects.

    Object sizes and thicknesses are in pixels of the network's input, and `min_tile_size` is in pixels of the image.
    """

    small_object_size: float = 20.0
    target_object_size: float = 32.0
    thin_object_thickness: float = 3.5
    target_object_thickness: float = 7.0
    min_tile_size: int = 96
    max_tiles: int = 600
    overlap_ratio: float = 0.18
    max_aspect_ratio: float = 2.2
    crops_per_class: int = 3
    border_ratio: float = 0.04
    tile_count_penalty: float = 0.35  # Selected on held-out classes of the synthetic workshop dataset.
    refinement_max_thickness: float = 0.0
    upscale_max_thickness: float = 0.0
    upscale_factor: float = 1.0
    refinement_context_factor: float = 1.35
    refinement_min_side_ratio: float = 0.3
    refinement_max_area_ratio: float = 0.5
    refinement_blend_weight: float = 0.6
    refinement_logit_threshold: float = 0.0
    close_up_max_objects: int = 0

    def __post_init__(self) -> None:
        for name in (
            "target_object_size",
            "target_object_thickness",
            "min_tile_size",
            "max_tiles",
            "max_aspect_ratio",
            "crops_per_class",
            "upscale_factor",
            "refinement_context_factor",
        ):
            check_minimum(f"tiling.{name}", getattr(self, name), 1)
        check_minimum("tiling.border_ratio", self.border_ratio, 0)
        if not 2 * self.border_ratio <= self.overlap_ratio < 1:
            raise PcnetError(
                f"tiling.overlap_ratio must be < 1 and >= 2 × tiling.border_ratio ({self.border_ratio}), "
                f"got {self.overlap_ratio}."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdaptationConfig:
    """Controls fine-tuning of the head on the support set. `steps=0` disables it."""

    steps: int = 0
    learning_rate: float = 6e-4
    views: int = 3
    episodes: int = 40
    good_enough: float = 0.9

    def __post_init__(self) -> None:
        check_minimum("adaptation.steps", self.steps, 0)
        check_minimum("adaptation.views", self.views, 1)
        check_minimum("adaptation.episodes", self.episodes, 1)
        if not self.learning_rate > 0:
            raise PcnetError(f"adaptation.learning_rate must be > 0, got {self.learning_rate}.")

    def serialize_for_fingerprint(self) -> bytes:
        """Returns the bytes that saved supports and journals hash. Changing them invalidates users' results."""
        return (
            f"Adaptation(steps={self.steps!r}, learning_rate={self.learning_rate!r}, views={self.views!r}, "
            f"episodes={self.episodes!r}, good_enough={self.good_enough!r})"
        ).encode()


@dataclasses.dataclass
class PCNetOptions:
    """The fields of the `PCNet` module that the base config lists under `model.options`."""

    temperature: float = 0.5
    distillation_weight: float = 1.0
    bce_weight: float = 1.0
    use_prototypes: bool = True
    masked_features: bool = False
    weigh_by_area: bool = True
    standardise_cues: bool = False
    jaccard_weight: float = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackboneConfig:
    name: str = "resnet50"
    weights: str = ""
    options: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    name: str = "pcnet"
    options: dict[str, Any] = dataclasses.field(default_factory=lambda: dataclasses.asdict(PCNetOptions()))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TreatmentsConfig:
    """The weights of Model Doctor's auxiliary losses."""

    category: float = 0.0
    boundary: float = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig:
    path: str = ""
    root: str = ""
    weights: tuple[float, ...] = ()
    class_lists: tuple[str, ...] = ()
    mask_values: str = "auto"
    image_pattern: str = ""
    mask_pattern: str = ""
    split: str = ""
    boxes: str = "outline"
    bands: tuple[int, ...] = ()
    images: str = "all"
    list: str = ""
    fold: int = -1
    folds: str = "auto"
    leave_out: tuple[str, ...] = ()
    left_out_pixels: str = "void"
    min_share: float = 0.0
    views: tuple[int, ...] = (1,)
    augmentation: str = "crops"
    fresh_augmentation: bool = True
    absent_share: float = 0.0
    negative_share: float = 0.0
    near_share: float = 0.0
    unreviewed: bool = False
    unannotated: str = "auto"
    split_version: int = 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    name: str = "sgd"
    learning_rate: float = 0.001
    momentum: float = 0.9
    weight_decay: float = 0.0001
    schedule: str = "constant"
    warmup_steps: int = 0
    clip_norm: float = 0.0
    slow_layers: tuple[str, ...] = ()
    slow_rate: float = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig:
    steps: int = 100_000
    batch_size: int = 8
    accumulate: int = 0
    workers: int = -1
    shots: tuple[int, ...] = (1,)
    extra_losses: dict[str, float] = dataclasses.field(default_factory=dict)
    log_every: int = 50
    checkpoint_every: int = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValidationConfig:
    hold_out: str = "classes"
    classes: tuple[str, ...] = ()
    share: float = 0.1
    every: int = 1000
    episodes: int = 500
    shots: int = 0
    group_variants: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The config of a training run, which its export records."""

    seed: int = 0
    image_size: int = 400
    inference_size: int = 0
    precision: str = "auto"
    zoom: bool = False
    tiling: TilingConfig = dataclasses.field(default_factory=TilingConfig)
    adaptation: AdaptationConfig = dataclasses.field(default_factory=AdaptationConfig)
    threshold: float = 0.5
    init_from: str = ""
    grow_from: str = ""
    feature_cache_gb: float = 0.0
    backbone: BackboneConfig = dataclasses.field(default_factory=BackboneConfig)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    treatments: TreatmentsConfig = dataclasses.field(default_factory=TreatmentsConfig)
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
    validation: ValidationConfig = dataclasses.field(default_factory=ValidationConfig)


def get_key_types(group: type = RunConfig, prefix: str = "") -> dict[str, Any]:
    """Returns the type annotation of each key in `group`, by dotted key."""
    key_types: dict[str, Any] = {}
    for field in dataclasses.fields(group):
        if isinstance(field.type, type) and dataclasses.is_dataclass(field.type):
            key_types |= get_key_types(field.type, f"{prefix}{field.name}.")
        else:
            key_types[prefix + field.name] = field.type
    return key_types
