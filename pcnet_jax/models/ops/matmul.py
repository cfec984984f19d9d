"""Mixed-precision matrix products: inputs in a chosen type and float32 outputs, in the forward and backward passes."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float


def matmul(
    lhs: Float[Array, "n c"], rhs: Float[Array, "_c _m"], dtype: DTypeLike, transpose_rhs: bool = False
) -> Float[Array, "n m"]:
    """Computes `lhs @ rhs` with inputs cast to `dtype` and a float32 output.

    Args:
        lhs: (n, c).
        rhs: (c, m), or (m, c) with `transpose_rhs`.
        dtype: the type of the inputs of this product and of its gradient's products.
        transpose_rhs: whether to compute `lhs @ rhs.T`. Never pass an operand made by `.T` instead: on a CPU, XLA then
            multiplies in float32.
    """
    multiply = _multiply if dtype == jnp.float32 else _multiply_with_custom_gradient
    return multiply(lhs, rhs, dtype, transpose_rhs)


def matmul_transposed_lhs(lhs: Float[Array, "n p"], rhs: Float[Array, "n q"], dtype: DTypeLike) -> Float[Array, "p q"]:
    """Computes `lhs.T @ rhs` with inputs cast to `dtype` and a float32 output.

    The CPU's fast kernel does not accept a transposed left operand, so the narrower operand is transposed in memory.
    """
    if lhs.shape[1] <= rhs.shape[1]:
        return _materialize(_multiply(_materialize(lhs.astype(dtype).T), rhs, dtype))
    return _materialize(_multiply(_materialize(rhs.astype(dtype).T), lhs, dtype)).T


def compute_matmul_gradients(
    dtype: DTypeLike, transpose_rhs: bool, operands: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    """Returns the gradients for `matmul`'s two `operands`, from products whose inputs are cast to `dtype`.

    Autodiff would leave `cotangent` in float32, and so would run both products in float32.
    """
    lhs, rhs = operands
    if transpose_rhs:
        rhs_gradient = matmul_transposed_lhs(cotangent, lhs, dtype)
    else:
        rhs_gradient = matmul_transposed_lhs(lhs, cotangent, dtype)
    lhs_gradient = _multiply(cotangent, rhs, dtype, not transpose_rhs)
    return lhs_gradient.astype(lhs.dtype), rhs_gradient.astype(rhs.dtype)


def _multiply(lhs: Array, rhs: Array, dtype: DTypeLike, transpose_rhs: bool = False) -> Array:
    subscripts = "nc,mc->nm" if transpose_rhs else "nc,cm->nm"
    return jnp.einsum(subscripts, lhs.astype(dtype), rhs.astype(dtype), preferred_element_type=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _multiply_with_custom_gradient(lhs: Array, rhs: Array, dtype: DTypeLike, transpose_rhs: bool) -> Array:
    return _multiply(lhs, rhs, dtype, transpose_rhs)


def _multiply_forward(
    lhs: Array, rhs: Array, dtype: DTypeLike, transpose_rhs: bool
) -> tuple[Array, tuple[Array, Array]]:
    return _multiply(lhs, rhs, dtype, transpose_rhs), (lhs, rhs)


_multiply_with_custom_gradient.defvjp(_multiply_forward, compute_matmul_gradients)


def _materialize(x: Array) -> Array:
    """Forces a CPU to store `x` in row-major order, so that XLA cannot fold a transpose into an adjacent product.

    Without the barrier, XLA would undo the transpose. Without the flattening, it would still treat `x` as transposed.
    """
    return jax.lax.platform_dependent(
        x, cpu=lambda x: jax.lax.optimization_barrier(x.ravel()).reshape(x.shape), default=lambda x: x
    )
