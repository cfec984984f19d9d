"""SAM 2.1 tiny, as a backbone with an additional method that decodes a prompt on its feature maps."""

from collections.abc import Sequence

import flax.linen as nn
from jaxtyping import Array, Float, UInt8

from pcnet_jax.models.backbones.base import Architecture, Tensors
from pcnet_jax.models.sam import conversion
from pcnet_jax.models.sam.hiera import Hiera
from pcnet_jax.models.sam.mask_decoder import MaskDecoder, to_nested_order
from pcnet_jax.models.sam.prompt_encoder import SamPrompt


class Sam(Architecture):
    """The image encoder and the mask decoder."""

    def setup(self) -> None:
        self.encoder = Hiera(self.dtype)
        self.decoder = MaskDecoder(self.dtype)

    def __call__(self, pixels: UInt8[Array, "b h h 3"]) -> list[Float[Array, "b _h _h _c"]]:
        """Returns the feature maps at strides 4, 8 and 16. The first two are permuted by `to_nested_order`."""
        fine, medium, coarse = self.encoder(pixels)
        return [to_nested_order(fine, 2), to_nested_order(medium, 1), coarse]

    def decode(
        self, feature_maps: Sequence[Float[Array, "_h _h _c"]], prompt: SamPrompt
    ) -> tuple[Float[Array, "masks g g"], Float[Array, " masks"]]:
        """Returns the candidate masks' logits at stride 4 and their predicted IoUs, for one image's `feature_maps`."""
        return self.decoder(feature_maps, prompt)

    @nn.nowrap
    def standard_name(self, name: str) -> str | None:
        return None if name.startswith(conversion.UNUSED_PREFIXES) else name

    @nn.nowrap
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return conversion.get_tensor_shapes()

    @nn.nowrap
    def convert(self, tensors: Tensors) -> Tensors:
        return conversion.convert_tensors(tensors)
