"""`Task`, the interface between the training loop and a model with its data."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from jaxtyping import Array, Float
from PIL import Image

from pcnet_jax.evaluation.metrics import DetectionErrors
from pcnet_jax.models.base import Metrics, Model, Params
from pcnet_jax.training.examples import RawExample
from pcnet_jax.training.frozen_backbone import FrozenBackbone
from pcnet_jax.training.loaders import BatchLoader


class ValidationResult(NamedTuple):
    """The scores of one validation.

    Attributes:
        miou: in per cent.
        image_count: the number of held-out images; 0 for episodic validation.
        errors: the misses and false alarms over all (image, class) pairs. It is None for episodic validation, in which
            every query contains its class.
    """

    miou: float
    image_count: int = 0
    errors: DetectionErrors | None = None

    def is_worse_than(self, other: "ValidationResult") -> bool:
        """Returns whether the mIoU is lower, or misses and false alarms are more, even if the mIoU is higher."""
        if self.miou < other.miou:
            return True
        if self.errors is None or other.errors is None:
            return False
        return self.errors.misses + self.errors.false_alarms > other.errors.misses + other.errors.false_alarms

    def __str__(self) -> str:
        return f"{self.miou:.1f} mIoU" + (f"; {self.errors}" if self.errors else "")


class Task(Protocol):
    """A model, its data, its loss and its validation. `FewShotTask` and `SupervisedTask` implement it."""

    @property
    def model(self) -> Model: ...

    @property
    def backbone(self) -> FrozenBackbone: ...

    @property
    def loader(self) -> BatchLoader: ...

    @property
    def trained_classes(self) -> Sequence[str]:
        """The qualified names of the base classes, sorted."""

    @property
    def accumulation_steps(self) -> int:
        """The number of microbatches in each optimizer step."""

    def build_model_inputs(self, backbone_params: Params, example: RawExample) -> Sequence[Any]:
        """Returns the model's positional arguments for one example. `backbone_params` is `backbone.params`."""

    def compute_loss(
        self, params: Params, backbone_params: Params, example: RawExample
    ) -> tuple[Float[Array, ""], Metrics]:
        """Returns one example's loss and metrics.

        A scalar metric is logged as its mean over the batch, and a vector as its standard deviation, `NAME_spread`.
        """

    def validate(self, params: Params) -> ValidationResult | None:
        """Scores `params` on the validation split, or returns None if nothing is held out."""

    def render_preview(self, params: Params) -> Image.Image:
        """Renders the predictions for a few validation images, which are the same in every call."""
