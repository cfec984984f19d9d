"""Dense and convolutional layers that replace Flax's, with the same parameters and faster kernels on a CPU."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pcnet_jax.models.ops.matmul import matmul
from pcnet_jax.models.ops.precision import get_activation_dtype

# With fewer channels, copying a convolution's input costs more than computing it as one matrix product saves.
_MIN_MATMUL_CHANNELS = 64
# Up to this many pixels per output channel, copying a map's patches costs less than transposing the kernel.
_MAX_PATCH_PIXELS_PER_FEATURE = 3


class Dense(nn.Module):
    """A dense layer, or a 1 × 1 convolution.

    Attributes:
        dtype: the type of the product's inputs.
        float32_output: whether the output is always float32. Otherwise its type is `get_activation_dtype(dtype)`.
    """

    features: int
    dtype: DTypeLike = jnp.float32
    use_bias: bool = True
    kernel_init: Callable[..., Array] = nn.initializers.lecun_normal()
    float32_output: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "*n c"]) -> Float[Array, "*n features"]:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        rows = x.reshape(-1, x.shape[-1])
        if self.float32_output or get_activation_dtype(self.dtype) == jnp.float32:
            y = matmul(rows, kernel, self.dtype)
        else:
            y = rows.astype(self.dtype) @ kernel.astype(self.dtype)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(y.dtype)
        return y.reshape(*x.shape[:-1], self.features)


class Conv(nn.Module):
    """A square convolution, padded by `kernel_size // 2`, whose output type is `get_activation_dtype(dtype)`.

    XLA's CPU convolutions support only float32. So on a CPU, only 3 × 3 convolutions with at least
    `_MIN_MATMUL_CHANNELS` input and output channels run in `dtype`, as matrix products.
    """

    features: int
    dtype: DTypeLike
    kernel_size: int = 3
    stride: int = 1

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b _h _w features"]:
        output_dtype = get_activation_dtype(self.dtype)

        def convolve_with_xla(dtype: DTypeLike, x: Array, kernel: Array) -> Array:
            y = jax.lax.conv_general_dilated(
                x.astype(dtype),
                kernel.astype(dtype),
                window_strides=(self.stride, self.stride),
                padding=[(self.kernel_size // 2, self.kernel_size // 2)] * 2,
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
            )
            return y.astype(output_dtype)

        def convolve_with_matmul(x: Array, kernel: Array) -> Array:
            is_small = x.shape[1] * x.shape[2] <= _MAX_PATCH_PIXELS_PER_FEATURE * self.features
            if self.stride > 1 or is_small:
                return _convolve_by_patches(x, kernel, self.stride, self.dtype).astype(output_dtype)
            return _convolve_by_shifts(x, kernel, self.dtype).astype(output_dtype)

        kernel_shape = self.kernel_size, self.kernel_size, x.shape[-1], self.features
        kernel = self.param("kernel", nn.initializers.lecun_normal(), kernel_shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        cpu_fn: Callable[..., Array] = functools.partial(convolve_with_xla, jnp.float32)
        accelerator_fn = functools.partial(convolve_with_xla, self.dtype)
        if self.kernel_size == 3 and min(x.shape[-1], self.features) >= _MIN_MATMUL_CHANNELS:
            cpu_fn = convolve_with_matmul
        elif self.dtype == jnp.float32:  # All platforms then run the same code.
            return cpu_fn(x, kernel) + bias
        return jax.lax.platform_dependent(x, kernel, cpu=cpu_fn, default=accelerator_fn) + bias.astype(output_dtype)


class NarrowConv(nn.Module):
    """A float32 3 × 3 convolution for few channels, whose gradient is far faster on a CPU than `nn.Conv`'s."""

    features: int

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h w features"]:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (3, 3, x.shape[-1], self.features))
        return _convolve_by_shifts(x, kernel, jnp.float32) + self.param("bias", nn.initializers.zeros, (self.features,))


def slice_windows(x: Float[Array, "b h w c"], size: int, stride: int) -> list[Float[Array, "b _h _w c"]]:
    """Returns the zero-padded input at each offset of a centered `size` × `size` window, in row-major order."""
    margin = (size // 2, size // 2)
    padded = jnp.pad(x, ((0, 0), margin, margin, (0, 0)))
    batch_size, height, width, channels = x.shape
    strides = (1, stride, stride, 1)
    return [
        jax.lax.slice(padded, (0, top, left, 0), (batch_size, top + height, left + width, channels), strides)
        for top in range(size)
        for left in range(size)
    ]


def _convolve_by_shifts(
    x: Float[Array, "b h w c"], kernel: Float[Array, "3 3 c n"], dtype: DTypeLike
) -> Float[Array, "b h w n"]:
    """Computes a 3 × 3 convolution as one matrix product.

    The product's input is three horizontal shifts of `x`. Its output has one block of channels per kernel row, and the
    three blocks are shifted vertically and summed.
    """
    batch_size, height, width, channels = x.shape
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    shifted = jnp.concatenate([padded[:, :, i : i + width] for i in range(3)], axis=-1).reshape(-1, 3 * channels)
    kernel_rows = kernel.reshape(3, 3 * channels, -1).swapaxes(0, 1).reshape(3 * channels, -1)
    y = matmul(shifted, kernel_rows, dtype)
    top, middle, bottom = jnp.split(y.reshape(batch_size, height + 2, width, -1), 3, axis=-1)
    return top[:, :height] + middle[:, 1 : 1 + height] + bottom[:, 2:]


def _convolve_by_patches(
    x: Float[Array, "b h w c"], kernel: Float[Array, "k k c n"], stride: int, dtype: DTypeLike
) -> Float[Array, "b _h _w n"]:
    """Computes a convolution as one matrix product (im2col), which copies the input k² times but not the kernel."""
    patches = jnp.concatenate(slice_windows(x.astype(dtype), len(kernel), stride), axis=-1)
    y = matmul(patches.reshape(-1, patches.shape[-1]), kernel.reshape(patches.shape[-1], -1), dtype)
    return y.reshape(*patches.shape[:-1], -1)
