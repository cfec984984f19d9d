"""The trainable layers on the patch grid, which propagate the cues and predict whether each class is present."""

from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pcnet_jax.models.similarity import matching

_BLOCKS_PER_PASS = 2


class AffinityMatrix(NamedTuple):
    """The symmetric, unnormalized affinities between the query's tokens, and the sums that normalize them."""

    weights: Float[Array, "n n"]
    row_sums: Float[Array, " n"]


class HeadOutput(NamedTuple):
    """The result of `SimilarityHead`."""

    hidden: Float[Array, "classes h w width"]
    first_pass_logits: Float[Array, "classes h w"]
    logits: Float[Array, "classes h w"]
    presence_logits: Float[Array, " classes"]


class PropagationBlock(nn.Module):
    """A residual block that mixes each token with its 3 × 3 neighbors, with similar tokens, and with the image."""

    @nn.compact
    def __call__(
        self, x: Float[Array, "classes h w c"], affinities: Sequence[AffinityMatrix]
    ) -> Float[Array, "classes h w c"]:
        class_count, height, width, channels = x.shape
        normalized = nn.LayerNorm(name="norm")(x)
        # The local and the global message have half of the channels each, and the two affinity messages a quarter each.
        messages = nn.Dense(channels * 3 // 2, name="send")(normalized)
        local_message, global_message, *affinity_messages = jnp.split(
            messages, [channels // 2, channels, channels * 5 // 4], axis=-1
        )

        branches = [normalized, nn.Conv(channels // 2, (3, 3), name="near")(local_message)]
        for message, affinity in zip(affinity_messages, affinities, strict=True):
            message = message.reshape(class_count, height * width, -1).swapaxes(1, 2)
            propagated = message @ affinity.weights / affinity.row_sums
            branches.append(propagated.swapaxes(1, 2).reshape(class_count, height, width, -1))
        pooled = jnp.concatenate([global_message.mean(axis=(1, 2)), global_message.max(axis=(1, 2))], axis=-1)

        y = nn.Dense(2 * channels, name="mix")(jnp.concatenate(branches, axis=-1))
        y += nn.Dense(2 * channels, name="whole")(pooled)[:, None, None]
        return x + nn.Dense(channels, kernel_init=nn.initializers.normal(0.02), name="out")(nn.relu(y))


class SimilarityHead(nn.Module):
    """Predicts logits on the patch grid in two passes, and then one presence logit for each class.

    The second pass adds cues from prototypes of the query, which are pooled under the first pass's prediction.

    Attributes:
        width: the number of hidden channels.
        affinity_layers: the two backbone layers whose token affinities propagate information, as indices into `query`.
        affinity_temperatures: the softmax temperature of each of `affinity_layers`.
        dtype: the type of the inputs of the affinities' products.
        use_extent_features: whether the presence classifier also gets the prediction's peak logits and area.
    """

    width: int
    affinity_layers: tuple[int, int]
    affinity_temperatures: tuple[float, float]
    dtype: DTypeLike
    use_extent_features: bool

    @nn.compact
    def __call__(
        self,
        token_cues: Float[Array, "classes h w _c"],
        global_cues: Float[Array, "classes _d"],
        query: Float[Array, "layers n c"],
        support_prototypes: Float[Array, "layers 2*classes c"],
    ) -> HeadOutput:
        affinities = []
        for layer, temperature in zip(self.affinity_layers, self.affinity_temperatures, strict=True):
            weights = matching.compute_affinities(query[layer], query[layer], temperature, self.dtype)
            affinities.append(AffinityMatrix(weights, weights.sum(axis=1)))

        def embed_cues(token_cues: Array, global_cues: Array, name: str) -> Array:
            token_embedding = nn.Dense(self.width, name=f"{name}_cues")(token_cues)
            return token_embedding + nn.Dense(self.width, name=f"{name}_overall")(global_cues)[:, None, None]

        def run_pass(x: Array, name: str) -> tuple[Array, Float[Array, "classes h w 1"]]:
            for i in range(_BLOCKS_PER_PASS):
                x = PropagationBlock(name=f"{name}{i}")(x, affinities)
            return x, nn.Dense(1, bias_init=nn.initializers.constant(-2), name=f"{name}_logit")(x)

        def pool_query(logits: Float[Array, "classes h w 1"]) -> Float[Array, "layers 2*classes c"]:
            probability = jax.nn.sigmoid(jax.lax.stop_gradient(logits))
            return matching.compute_query_prototypes(query, probability.reshape(len(logits), -1))

        x, first_pass_logits = run_pass(embed_cues(token_cues, global_cues, "first"), "first")

        query_prototypes = pool_query(first_pass_logits)
        second_token_cues = matching.compute_prototype_cosines(query, query_prototypes).reshape(*x.shape[:3], -1)
        second_global_cues = matching.compare_prototypes(query_prototypes, support_prototypes)
        x, logits = run_pass(x + embed_cues(second_token_cues, second_global_cues, "second"), "second")
        hidden = nn.LayerNorm(name="norm")(x)

        # The presence classifier's inputs are pooled with weights proportional to the squared probability.
        pooling_weights = jax.nn.softmax(2 * jax.nn.log_sigmoid(jax.lax.stop_gradient(logits)), axis=(1, 2))
        pooled = [jnp.sum(pooling_weights * values, axis=(1, 2)) for values in (hidden, token_cues, logits / 4)]
        prototype_cosines = matching.compare_prototypes(pool_query(logits), support_prototypes)
        presence_features = jnp.concatenate([*pooled, global_cues, prototype_cosines], axis=-1)
        if self.use_extent_features:
            area = jax.nn.sigmoid(logits).sum(axis=(1, 2))
            extent = [logits.max(axis=(1, 2)) / 4, jnp.log(area + 0.1) / 3, first_pass_logits.max(axis=(1, 2)) / 4]
            presence_features = jnp.concatenate([presence_features, *jax.lax.stop_gradient(extent)], axis=-1)
        presence_hidden = nn.relu(nn.Dense(self.width, name="weigh")(presence_features))
        presence_logits = nn.Dense(1, name="presence")(presence_hidden)[:, 0]
        return HeadOutput(hidden, first_pass_logits[..., 0], logits[..., 0], presence_logits)
