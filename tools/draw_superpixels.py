"""Draws the superpixels that a training run's boundary treatment has learned, on any image.

python -m tools.draw_superpixels --workdir=RUN --out=OUTPUT.png IMAGE [--data=DATASET]

With --data, it also counts the pixels whose class differs from their superpixel's majority class, and does the same for
a regular grid.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int
from PIL import Image

from pcnet_jax.data.io import images
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.data.transforms import build_host_mask_pyramid, resize_image, resize_label_map
from pcnet_jax.models import treatments
from pcnet_jax.models.base import FewShotModel
from pcnet_jax.storage import arrays
from pcnet_jax.structures.label_maps import IGNORE_INDEX
from pcnet_jax.training import few_shot, supervised, work_directory
from pcnet_jax.visualization.drawing import find_boundaries

# Returns the superpixel ID of each pixel, at the model's output resolution.
type SuperpixelPredictor = Callable[[images.RgbImage], Int[np.ndarray, "size size"]]

_BOUNDARY_COLOR = (255, 214, 0)


def load_superpixel_predictor(workdir: str) -> SuperpixelPredictor:
    """Loads the superpixel branch of a run's latest checkpoint, and exits if it has none."""
    export = work_directory.export_run(workdir, prefer_best=False)
    checkpoint_directory = work_directory.resolve_path(workdir) / work_directory.LATEST_CHECKPOINTS
    params = arrays.load_checkpoint(checkpoint_directory, export.step)["params"]
    if treatments.SUPERPIXEL_BRANCH_NAME not in params:
        sys.exit(f"{workdir} has no superpixel branch; train with --config.treatments.boundary=13.")
    model, backbone, image_size = export.build_model(export.load_backbone(np.float32), export.config["image_size"])
    support_masks: dict[str, Any] = {}
    build_model_inputs: Any = supervised.build_model_inputs
    if isinstance(model, FewShotModel):
        # The shallow feature map does not depend on the support set, so a dummy mask is enough.
        masks, valid = build_host_mask_pyramid([np.ones((1, 1), np.uint16)], [1], model.get_mask_sizes(image_size))
        support_masks = {"masks": masks, "valid": valid}
        build_model_inputs = few_shot.build_model_inputs

    @jax.jit
    def predict_superpixels(params: Any, backbone_params: Any, pixels: np.ndarray) -> jax.Array:
        example = support_masks | {"images": jnp.stack([pixels] * 2)}
        inputs = build_model_inputs(backbone.architecture, backbone_params, example)
        prediction: Any = model.apply({"params": params}, *inputs)
        logits: Any = treatments.SuperpixelBranch().apply(
            {"params": params[treatments.SUPERPIXEL_BRANCH_NAME]},
            prediction.intermediates["shallow"],
            prediction.logits.shape[1:],
        )
        return treatments.assign_superpixels(logits)

    return lambda pixels: np.asarray(predict_superpixels(params, backbone.params, resize_image(pixels, image_size)))


def count_impure_pixels(superpixel_ids: np.ndarray, labels: np.ndarray) -> int:
    """Counts the valid pixels whose label is not the most frequent one in their superpixel."""
    is_valid = labels != IGNORE_INDEX
    if not is_valid.any():
        return 0
    histograms = [
        np.bincount(superpixel_ids[labels == label], minlength=superpixel_ids.max() + 1)
        for label in np.unique(labels[is_valid])
    ]
    return int(is_valid.sum() - np.max(histograms, axis=0).sum())


def _print_impurity(predict_superpixels: SuperpixelPredictor, dataset_path: str) -> None:
    learned_count = grid_count = 0
    for sample in load_dataset(dataset_path).samples:
        image, labels = sample.read()
        superpixel_ids = predict_superpixels(images.to_rgb8(image))
        size = len(superpixel_ids)
        truth = resize_label_map(labels, size)
        cell_indices = np.arange(size) // treatments.SUPERPIXEL_CELL_SIZE
        learned_count += count_impure_pixels(superpixel_ids, truth)
        grid_count += count_impure_pixels(np.add.outer(cell_indices * size, cell_indices), truth)
    print(f"Pixels in a superpixel of another class: {learned_count:,}; with a regular grid: {grid_count:,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image", type=Path)
    parser.add_argument("--workdir", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--data")
    arguments = parser.parse_args()
    if arguments.out.exists():
        sys.exit(f"--out={arguments.out} already exists; choose another path.")

    pixels = np.array(images.to_rgb8(images.read_image(arguments.image)))
    height, width = pixels.shape[:2]
    predict_superpixels = load_superpixel_predictor(arguments.workdir)
    superpixel_ids = Image.fromarray(predict_superpixels(pixels)).resize((width, height), Image.Resampling.NEAREST)
    pixels[find_boundaries(np.asarray(superpixel_ids))] = _BOUNDARY_COLOR
    Image.fromarray(pixels).save(arguments.out)
    if arguments.data:
        _print_impurity(predict_superpixels, arguments.data)


if __name__ == "__main__":
    main()
