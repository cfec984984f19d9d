"""A trained head in memory, with the inference config of its export."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from pcnet_jax.config import AdaptationConfig, TilingConfig
from pcnet_jax.inference.exports import Export
from pcnet_jax.migrations.supports import compute_legacy_model_fingerprint
from pcnet_jax.models.base import Model, Params
from pcnet_jax.runtime import devices
from pcnet_jax.storage.fingerprints import compute_stored_fingerprint


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TrainedModel:
    """The trainable part of a model, which `SupportEncoder` and `Predictor` share. It excludes the frozen backbone.

    Attributes:
        module: the Flax module.
        params: the parameters of `module`.
        fingerprint: identifies the weights, the image size and the bands. Saved supports and journals store it.
        legacy_fingerprint: an equivalent of `fingerprint` that older supports and journals store.
        tiling: None if images are always processed whole.
        adaptation: None if the head is not fine-tuned on the support set.
        trained_classes: the names of the classes in the training set.
        trained_images: the content hashes of a supervised model's training images.
    """

    module: Model = dataclasses.field(repr=False)
    params: Params = dataclasses.field(repr=False)
    fingerprint: str
    legacy_fingerprint: str = dataclasses.field(default="", repr=False)
    tiling: TilingConfig | None = dataclasses.field(default=None, repr=False)
    adaptation: AdaptationConfig | None = dataclasses.field(default=None, repr=False)
    trained_classes: Sequence[str] = dataclasses.field(default=(), repr=False)
    trained_images: Sequence[str] = dataclasses.field(default=(), repr=False)

    @classmethod
    def from_export(
        cls, export: Export, module: Model, *, image_size: int, bands: Sequence[int], zoom: bool | None, adapt: bool
    ) -> "TrainedModel":
        """Combines an export with its module. The keyword arguments are those of `Segmenter.load`."""
        config, export_fingerprint = export.migrated_config, export.compute_model_fingerprint()
        uses_tiling = config["zoom"] if zoom is None else zoom
        uses_adaptation = adapt and config["adaptation"]["steps"]
        return cls(
            module=module,
            params=export.params,
            fingerprint=compute_stored_fingerprint(export_fingerprint, image_size, *bands),
            legacy_fingerprint=compute_legacy_model_fingerprint(export_fingerprint, image_size, bands),
            tiling=TilingConfig(**config["tiling"]) if uses_tiling else None,
            adaptation=AdaptationConfig(**config["adaptation"]) if uses_adaptation else None,
            trained_classes=export.trained_classes,
            trained_images=export.trained_images,
        )

    def has_fingerprint(self, fingerprint: str) -> bool:
        """Returns whether a stored `fingerprint` identifies this model."""
        return fingerprint in (self.fingerprint, self.legacy_fingerprint)

    def get_device_params(self) -> Params:
        """Returns `params` on the calling thread's device. They are copied once for each device."""
        return self._replicated_params()

    @functools.cached_property
    def _replicated_params(self) -> Callable[[], Params]:
        return devices.replicate_lazily(self.params)
