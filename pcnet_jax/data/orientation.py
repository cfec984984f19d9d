"""Rotates annotations from tools that ignore EXIF orientation, so that they match the upright image.

Only orientations 5 to 8 are handled. They swap height and width, which reveals that a tool ignored them.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Num

from pcnet_jax.data.io import images
from pcnet_jax.errors import PcnetError
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.instances import Instance
from pcnet_jax.structures.label_maps import LabelMap

UPRIGHT_ORIENTATION = 1
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


def orient_points(
    points: Num[np.ndarray, "n 2"], stored_shape: tuple[int, int], orientation: int
) -> Num[np.ndarray, "n 2"]:
    """Maps points from the stored image to the upright image.

    Args:
        points: (x, y) pixel indices in the stored image.
        stored_shape: the (height, width) of the stored image.
        orientation: one of `TRANSPOSING_ORIENTATIONS`.
    """
    stored_height, stored_width = stored_shape
    x, y = points.T
    upright_x = stored_height - 1 - y if orientation in (6, 7) else y
    upright_y = stored_width - 1 - x if orientation in (7, 8) else x
    return np.column_stack([upright_x, upright_y])


def orient_box(box: Box, stored_shape: tuple[int, int], orientation: int) -> Box:
    """Maps a box from the stored image to the upright image. See `orient_points`."""
    x0, y0, x1, y1 = box.xyxy
    corner_pixels = orient_points(np.array([[x0, y0], [x1 - 1, y1 - 1]]), stored_shape, orientation)
    left, top = corner_pixels.min(axis=0).tolist()
    return Box(top, left, height=box.width, width=box.height)


def _infer_orientation(
    label_shape: tuple[int, ...],
    source: images.ImageSource,
    image_shape: tuple[int, ...],
    label_name: object,
    image_name: object,
) -> int:
    """Returns the EXIF orientation that maps annotations of `label_shape` onto the upright image."""
    if label_shape == image_shape:
        return UPRIGHT_ORIENTATION
    if label_shape[::-1] == image_shape and not isinstance(source, np.ndarray):
        with images.open_image(source) as stored_image:
            orientation = images.get_exif_orientation(stored_image)
        if orientation in TRANSPOSING_ORIENTATIONS:
            return orientation
    raise PcnetError(
        f"{label_name} is for {label_shape[1]} × {label_shape[0]} pixels, but {image_name} has {image_shape[1]} × "
        f"{image_shape[0]}; create the mask at the image's own size."
    )


def align_label_map(
    labels: LabelMap, source: images.ImageSource, image_shape: tuple[int, ...], label_name: object, image_name: object
) -> LabelMap:
    """Returns `labels` in the orientation of the upright image.

    Args:
        labels: a label map of either the upright or the stored image.
        source: the image, which is opened only if the shapes differ.
        image_shape: the (height, width) of the upright image.
        label_name: names the labels in the error message.
        image_name: names the image in the error message.

    Raises:
        PcnetError: if the shapes differ, and the image's EXIF orientation does not explain it.
    """
    orientation = _infer_orientation(labels.shape, source, image_shape, label_name, image_name)
    return labels if orientation == UPRIGHT_ORIENTATION else images.apply_exif_orientation(labels, orientation)


def align_instances(
    instances: Sequence[Instance],
    source: images.ImageSource,
    image_shape: tuple[int, int],
    label_name: object,
    image_name: object,
) -> list[Instance]:
    """Returns `instances` in the orientation of the upright image. See `align_label_map`."""
    label_shape = instances[0].image_shape if instances else image_shape
    orientation = _infer_orientation(label_shape, source, image_shape, label_name, image_name)
    if orientation == UPRIGHT_ORIENTATION:
        return list(instances)
    return [
        dataclasses.replace(
            instance,
            bounds=orient_box(instance.bounds, label_shape, orientation),
            pixels=images.apply_exif_orientation(instance.cropped_mask, orientation),
            image_shape=image_shape,
        )
        for instance in instances
    ]
