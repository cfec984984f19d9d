"""Few-shot segmentation in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

from pcnet_jax.errors import PcnetError

if TYPE_CHECKING:
    from pcnet_jax.inference.feature_extractor import Embedding
    from pcnet_jax.inference.network import Network, load_network
    from pcnet_jax.inference.prompts.outline import Outline
    from pcnet_jax.inference.prompts.prompt_segmenter import PromptSegmenter
    from pcnet_jax.inference.result import Result
    from pcnet_jax.inference.segmenter import Segmenter
    from pcnet_jax.inference.support import Support
    from pcnet_jax.structures.instances import Instance

__version__ = "0.1.0"
__all__ = [
    "Embedding",
    "Instance",
    "Network",
    "Outline",
    "PcnetError",
    "PromptSegmenter",
    "Result",
    "Segmenter",
    "Support",
    "load_network",
]

# These names are imported on first use, because importing JAX takes a second and `pcnet --help` does not need it.
_MODULE_BY_NAME = {
    "Embedding": "pcnet_jax.inference.feature_extractor",
    "Instance": "pcnet_jax.structures.instances",
    "Network": "pcnet_jax.inference.network",
    "load_network": "pcnet_jax.inference.network",
    "Outline": "pcnet_jax.inference.prompts.outline",
    "PromptSegmenter": "pcnet_jax.inference.prompts.prompt_segmenter",
    "Result": "pcnet_jax.inference.result",
    "Segmenter": "pcnet_jax.inference.segmenter",
    "Support": "pcnet_jax.inference.support",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)
