"""The PCNet paper's model variants, and the mIoU that it reports on its private SS-9i dataset, over four folds."""

from typing import NamedTuple


class Condition(NamedTuple):
    """A model variant evaluated with a number of shots, which is 0 for the supervised model."""

    variant: str
    shots: int = 1

    @property
    def title(self) -> str:
        return f"{self.variant}, {self.shots}-shot" if self.shots else self.variant


class Claim(NamedTuple):
    """The paper's finding that one condition has a higher mIoU than another."""

    better: Condition
    worse: Condition


# The variants' names also determine the directory names of their runs.
PCNET = "PCNet"
DEFAULT_MODEL = "shipped model"
SUPERVISED = "supervised PSPNet"
NO_PROTOTYPES = "no prototypes"
NO_DISTILLATION = "no distillation"
MASKED_FEATURES = "masked features"
TEMPERATURE_VARIANTS = {0.5: PCNET, 1.0: "T = 1", 2.0: "T = 2", 3.0: "T = 3"}

# The KEY=VALUE under `model.options` that turns PCNet into each variant.
MODEL_OPTIONS = {
    NO_PROTOTYPES: "use_prototypes=false",
    NO_DISTILLATION: "distillation_weight=0",
    MASKED_FEATURES: "masked_features=true",
} | {name: f"temperature={temperature}" for temperature, name in TEMPERATURE_VARIANTS.items() if name != PCNET}

_MIOU_BY_TEMPERATURE = {0.5: 55.59, 1.0: 55.08, 2.0: 54.75, 3.0: 54.18}
_MIOU_BY_SHOTS = {1: 53.55, 5: 62.98, 8: 63.49, 10: 64.79, 12: 65.41, 13: 66.00, 14: 66.07, 15: 66.22}
SHOT_COUNTS = tuple(_MIOU_BY_SHOTS)

# By experiment. In Tables 1 and 2 the baseline is DCAMA itself. Figure 9 gives only the gain over its baseline, 21.93%.
PUBLISHED_MIOU: dict[str, dict[Condition, float]] = {
    "models": {
        Condition(NO_PROTOTYPES): 53.28,
        Condition(NO_PROTOTYPES, 5): 61.38,
        Condition(PCNET): 55.59,
        Condition(PCNET, 5): 64.54,
    },
    "modules": {Condition(NO_PROTOTYPES): 51.58, Condition(NO_DISTILLATION): 53.82, Condition(PCNET): 55.59},
    "temperature": {
        Condition(TEMPERATURE_VARIANTS[temperature]): miou for temperature, miou in _MIOU_BY_TEMPERATURE.items()
    },
    "attention": {Condition(PCNET): 55.59},
    "shots": {
        **{Condition(PCNET, shots): miou for shots, miou in _MIOU_BY_SHOTS.items()},
        Condition(SUPERVISED, 0): 65.91,
    },
}

CLAIMS: dict[str, list[Claim]] = {
    "models": [Claim(Condition(PCNET, shots), Condition(NO_PROTOTYPES, shots)) for shots in (1, 5)],
    "modules": [
        Claim(Condition(NO_DISTILLATION), Condition(NO_PROTOTYPES)),
        Claim(Condition(PCNET), Condition(NO_DISTILLATION)),
    ],
    "temperature": [
        Claim(Condition(PCNET), Condition(name)) for name in TEMPERATURE_VARIANTS.values() if name != PCNET
    ],
    "attention": [Claim(Condition(PCNET), Condition(MASKED_FEATURES))],
    "shots": [
        Claim(Condition(PCNET, 5), Condition(PCNET)),
        Claim(Condition(PCNET, 15), Condition(PCNET, 5)),
        Claim(Condition(PCNET, 15), Condition(SUPERVISED, 0)),
    ],
}
