"""Keeps and draws the cases with the largest fractions of wrong pixels."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from pcnet_jax.data.io import images
from pcnet_jax.diagnosis.cases import DiagnosisCase
from pcnet_jax.diagnosis.pixel_errors import ErrorKind, ErrorMasks
from pcnet_jax.structures.label_maps import IGNORE_INDEX, LabelMap
from pcnet_jax.visualization import drawing

ERROR_COLORS: dict[ErrorKind, tuple[int, int, int]] = {"boundary": (0, 114, 178), "category": (213, 94, 0)}
_MAX_FAILURE_CASES = 8
_MAX_PANEL_SIZE = 480  # The longer side, in pixels.


class FailureCase(NamedTuple):
    """A case that the report displays.

    Attributes:
        name: the case's name.
        error_fraction: the fraction of its valid pixels that are wrong.
        error_pixels: its number of wrong pixels, by kind of error.
        panels: thumbnails of the support image, the ground truth, the prediction and the errors, by caption.
    """

    name: str
    error_fraction: float
    error_pixels: Mapping[ErrorKind, int]
    panels: Mapping[str, Image.Image]


class FailureCaseRanking:
    """The worst cases so far, with at most one of each name. Memory use does not grow with the number of cases."""

    def __init__(self) -> None:
        self.cases: list[FailureCase] = []  # In descending order of error fraction.

    def add_case(self, case: DiagnosisCase, errors: ErrorMasks) -> None:
        """Draws and keeps `case` if it is among the worst so far."""
        error_pixels = errors.count_pixels()
        error_fraction = sum(error_pixels.values()) / max(int(np.sum(case.truth != IGNORE_INDEX)), 1)
        evicted = self._find_eviction_candidate(case.name)
        if error_fraction <= (evicted.error_fraction if evicted else 0):
            return
        self.cases = [failure for failure in self.cases if failure is not evicted]
        self.cases.append(FailureCase(case.name, error_fraction, error_pixels, _draw_panels(case, errors)))
        self.cases.sort(key=lambda failure: -failure.error_fraction)

    def _find_eviction_candidate(self, name: str) -> FailureCase | None:
        """Returns the case with the same name or, if there is none and the ranking is full, the last case."""
        for failure in self.cases:
            if failure.name == name:
                return failure
        return self.cases[-1] if len(self.cases) == _MAX_FAILURE_CASES else None


def _draw_panels(case: DiagnosisCase, errors: ErrorMasks) -> dict[str, Image.Image]:
    panels = {}
    if case.support_preview:
        support_pixels = images.to_rgb8(case.support_preview.image)
        panels["Example"] = _draw_overlay(support_pixels, case.support_preview.labels, case.evaluated_labels)
    pixels = images.to_rgb8(case.image)
    panels["Truth"] = _draw_overlay(pixels, case.truth, case.evaluated_labels)
    panels["Prediction"] = _draw_overlay(pixels, case.predicted, case.evaluated_labels)
    panels["Errors"] = _draw_errors(pixels, errors)
    for panel in panels.values():
        panel.thumbnail((_MAX_PANEL_SIZE, _MAX_PANEL_SIZE))
    return panels


def _draw_overlay(pixels: images.RgbImage, labels: LabelMap, visible_labels: Sequence[int]) -> Image.Image:
    return drawing.draw_overlay(pixels, np.where(np.isin(labels, visible_labels), labels, 0))


def _draw_errors(pixels: images.RgbImage, errors: ErrorMasks) -> Image.Image:
    """Draws the wrong pixels in color over a light grayscale copy of the image."""
    light_gray = np.asarray(Image.fromarray(pixels).convert("L")) // 3 + 170
    canvas = np.repeat(light_gray[..., None], 3, axis=-1)
    for kind, is_error in errors.by_kind.items():
        canvas[is_error] = ERROR_COLORS[kind]
    return Image.fromarray(canvas)
