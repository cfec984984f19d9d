"""Ridge regression, solved by conjugate gradients.

Conjugate gradients need no Gram matrix for each class. They also avoid batched LAPACK calls, two of which at once
deadlock XLA's thread pool on a two-core CPU.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


class RidgeSolverConfig(NamedTuple):
    """The L2 penalty λ, and the relative tolerance and iteration limit at which conjugate gradients stop."""

    penalty: float
    tolerance: float
    max_steps: int


def solve_ridge_system(
    multiply_by_gram: Callable[[Array], Array], target: Float[Array, " c"], solver: RidgeSolverConfig
) -> Float[Array, " c"]:
    """Solves (G + λI)·x = `target` for x, where `multiply_by_gram(x)` is G·x."""

    def apply_system(x: Array) -> Array:
        return multiply_by_gram(x) + solver.penalty * x

    solution, _ = jax.scipy.sparse.linalg.cg(apply_system, target, tol=solver.tolerance, maxiter=solver.max_steps)
    return solution


def solve_weighted_ridge(
    tokens: Float[Array, "n c"], weights: Float[Array, "t n"], targets: Float[Array, "t c"], solver: RidgeSolverConfig
) -> Float[Array, "t c"]:
    """Solves (Xᵀ·diag(w)·X + λI)·x = target, where X is `tokens`, for each row of `weights` and `targets`."""

    def solve_row(row_weights: Array, target: Array) -> Array:
        def multiply_by_gram(x: Array) -> Array:
            scores = jnp.einsum("c,nc->n", x, tokens, precision="highest")
            return jnp.matmul(row_weights * scores, tokens, precision="highest")

        return solve_ridge_system(multiply_by_gram, target, solver)

    return jax.vmap(solve_row)(weights, targets)
