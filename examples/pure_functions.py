"""Runs the default model as pure functions, under `jit`, `vmap`, `grad` and `jax.export`, on synthetic images.

    python examples/pure_functions.py

JAX needs the flatbuffers package to serialize a program.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from pcnet_jax import load_network


def generate_examples(count: int, size: int = 112) -> tuple[np.ndarray, np.ndarray]:
    """Returns uint8 images of a red disc on noise, (count, size, size, 3), and boolean masks, (count, size, size)."""
    rng = np.random.default_rng(0)
    y, x = np.indices((size, size))
    centers_yx = rng.uniform(0.3, 0.7, (count, 2)) * size
    masks = np.stack([np.hypot(y - center_y, x - center_x) < size / 5 for center_y, center_x in centers_yx])
    images = rng.integers(80, size=(*masks.shape, 3), dtype=np.uint8)
    images[masks] = (220, 40, 40)
    return images, masks


network, params = load_network(image_size=112, precision="float32")  # Or load_network("my_model").
images, masks = generate_examples(5)

# Encode two support images once, and predict a batch of queries.
support = jax.jit(network.encode)(params, images[:2], masks[:2])
logits = jax.jit(jax.vmap(network.predict, in_axes=(None, 0, None)))(params, images[2:], support)
predicted_masks = jax.image.resize(logits[:, 0], masks[2:].shape, "linear") > 0
print(f"IoU: {np.sum(predicted_masks & masks[2:]) / np.sum(predicted_masks | masks[2:]):.2f}")

# Train the head on one episode. The backbone's features are computed once, and are passed instead of the images.
support_features, query_features = network.embed(params, images[0]), network.embed(params, images[1])


def compute_loss(head_params: Any) -> Float[Array, ""]:
    all_params = params | {"head": head_params}
    episode_support = network.encode(all_params, [support_features], masks[:1])
    (query_logits,) = network.predict(all_params, query_features, episode_support)
    target = jax.image.resize(jnp.float32(masks[1]), query_logits.shape, "linear")
    return optax.sigmoid_binary_cross_entropy(query_logits, target).mean()


compute_loss_and_gradient = jax.jit(jax.value_and_grad(compute_loss))
initial_loss, gradient = compute_loss_and_gradient(params["head"])
updated_loss, _ = compute_loss_and_gradient(optax.tree.add_scale(params["head"], -0.01, gradient))
print(f"Loss: {initial_loss:.4f}; after one step: {updated_loss:.4f}")

# Serialize the program, to run it without this package. The parameters and the support remain its arguments.
serialized = jax.export.export(jax.jit(network.predict))(params, images[2], support).serialize()
restored_logits = jax.export.deserialize(serialized).call(params, images[2], support)
print(f"The stored program differs by {np.abs(restored_logits - logits[0]).max():.0e}")
