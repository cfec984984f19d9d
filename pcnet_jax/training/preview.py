"""Renders ground truth and predictions on a few validation images, for TensorBoard."""

from collections.abc import Iterable, Mapping

import numpy as np
from PIL import Image

from pcnet_jax.data import transforms
from pcnet_jax.data.io import images
from pcnet_jax.evaluation.runner import QueryResult
from pcnet_jax.structures.label_maps import remap_labels
from pcnet_jax.visualization import drawing

COLUMN_COUNT = 4
_THUMBNAIL_SIZE = 192


def render_column(result: QueryResult, label_mapping: Mapping[int, int]) -> images.RgbImage:
    """Returns two square overlays on the query: the ground truth above the prediction.

    `label_mapping` maps the model's labels to the dataset's.
    """
    pixels = transforms.resize_image(images.to_rgb8(result.query.image.read_image()), _THUMBNAIL_SIZE)
    ground_truth = remap_labels(result.query.labels, label_mapping)
    overlays = []
    for label_map in (ground_truth, result.mask):
        resized_labels = transforms.resize_label_map(label_map.astype(np.uint16), _THUMBNAIL_SIZE)
        overlays.append(drawing.draw_overlay(pixels, resized_labels))
    return np.vstack(overlays)


def join_columns(columns: Iterable[images.RgbImage]) -> Image.Image:
    return Image.fromarray(np.hstack(list(columns)))
