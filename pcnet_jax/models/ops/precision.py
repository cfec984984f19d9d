"""Selection of the floating-point types in which a network computes."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pcnet_jax.errors import PcnetError
from pcnet_jax.runtime import devices

_MIN_BFLOAT16_COMPUTE_CAPABILITY = 8  # NVIDIA Ampere


@functools.cache
def _has_fast_bfloat16() -> bool:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        cpu_info = Path("/proc/cpuinfo")
        return cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()
    if device.platform == "tpu":
        return True
    capability = str(getattr(device, "compute_capability", ""))
    return capability.replace(".", "").isdigit() and float(capability) >= _MIN_BFLOAT16_COMPUTE_CAPABILITY


def resolve_compute_dtype(precision: str) -> DTypeLike:
    """Returns the type of the inputs of matrix products. Sums, softmax, losses and parameters are always float32.

    Args:
        precision: "float32", "bfloat16", or "auto", which is bfloat16 if the first local device has native support.
    """
    if precision == "auto":
        return jnp.bfloat16 if _has_fast_bfloat16() else jnp.float32
    if precision not in ("float32", "bfloat16"):
        raise PcnetError(f"precision must be auto, float32 or bfloat16, got {precision!r}.")
    return jnp.bfloat16 if precision == "bfloat16" else jnp.float32


def get_activation_dtype(dtype: DTypeLike) -> DTypeLike:
    """Returns the type of a layer's output: `dtype` on an accelerator, and float32, its kernels' output, on a CPU."""
    return dtype if devices.is_accelerator() else jnp.float32


def use_full_precision_for(dtype: DTypeLike) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which matrix products do not round their inputs, if `dtype` is float32.

    By default, a GPU rounds the inputs of float32 products to TF32, and a TPU rounds them to bfloat16.
    """
    return jax.default_matmul_precision("highest") if dtype == jnp.float32 else contextlib.nullcontext()


class PrecisionModule(nn.Module):
    """Base class of a top-level network, which applies `use_full_precision_for` to all of its layers.

    Attributes:
        dtype: the type of the inputs of matrix products. With float32, they are not rounded on any device.
    """

    dtype: DTypeLike = jnp.float32

    @nn.nowrap
    def apply(self, *args: Any, **kwargs: Any) -> Any:
        with use_full_precision_for(self.dtype):
            return super().apply(*args, **kwargs)
