"""Scores a model on synthetic scenes of novel classes: a thin rail, tiny bolts, and swapped support masks.

python -m tools.small_objects [--model=DIR] [--bolt_queries=N]
"""

import argparse
import resource
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from pcnet_jax import Segmenter
from pcnet_jax.data.synthetic import cabin
from pcnet_jax.data.synthetic.canvas import SceneCanvas, SyntheticScene, apply_lighting
from pcnet_jax.structures import components

BOLT_LABEL = 4
_RAIL_LABEL = 1
_LOCKER_LABEL = 8
_DISTRACTOR_LABELS = range(16, 37)
_PIXELS_PER_DISTRACTOR = 600_000
_BOLTS_PER_QUERY = 10


class BoltDetectionResult(NamedTuple):
    """The result for one query.

    Attributes:
        detected_count: the bolts of which at least half the pixels are predicted.
        false_positive_count: the predicted components that touch no bolt.
        seconds: the time to segment the query.
    """

    detected_count: int
    false_positive_count: int
    seconds: float


def _compute_pooled_iou(mask_pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    intersection = sum(np.sum(predicted & truth) for predicted, truth in mask_pairs)
    union = sum(np.sum(predicted | truth) for predicted, truth in mask_pairs)
    return float(intersection / union)


def _paste_design(canvas: SceneCanvas, label: int, length: float, rng: np.random.Generator, **pose: float) -> None:
    sprite = cabin.draw_posed_sprite(cabin.CABIN_DESIGNS[label], length, rng, **pose)
    canvas.paste_object(sprite, label, rng, shadow=0.35)


def draw_rail_scene(seed: int) -> SyntheticScene:
    """Draws a 320 × 240 scene with a rail 4 pixels wide at a random angle, a locker and a bolt."""
    rng = np.random.default_rng([2, seed])
    canvas = SceneCanvas(cabin.draw_wall(rng, (320, 240), panel_width=140))
    _paste_design(canvas, _LOCKER_LABEL, 80, rng)
    _paste_design(canvas, BOLT_LABEL, 28, rng)
    rail = Image.new("RGBA", (880, 880))  # It is drawn at four times its size, for antialiasing.
    ImageDraw.Draw(rail).rectangle((0, 432, 879, 447), (70, 100, 160))
    canvas.paste_object(rail.rotate(rng.uniform(0, 180), Image.Resampling.BILINEAR).reduce(4), _RAIL_LABEL, rng)
    return SyntheticScene(apply_lighting(canvas.image, rng), canvas.labels)


def draw_bolt_scene(seed: int, bolt_count: int, size_wh: tuple[int, int] = (6000, 4000)) -> SyntheticScene:
    """Draws bolts about 20 pixels across, among distractor objects of about 40 to 600 pixels."""
    rng = np.random.default_rng([3, seed])
    canvas = SceneCanvas(cabin.draw_wall(rng, size_wh, panel_width=700))
    width, height = size_wh
    for label in rng.choice(_DISTRACTOR_LABELS, width * height // _PIXELS_PER_DISTRACTOR).tolist():
        _paste_design(canvas, label, np.exp(rng.uniform(3.7, 6.4)), rng)
    for _ in range(bolt_count):
        _paste_design(canvas, BOLT_LABEL, 21, rng, max_tilt=0.05)
    return SyntheticScene(apply_lighting(canvas.image, rng), canvas.labels)


def measure_rail_iou(segmenter: Segmenter, episode_count: int) -> float:
    """Returns the pooled 1-shot IoU on rail scenes, from 0 to 1."""
    mask_pairs = []
    for seed in range(episode_count):
        support_image, support_labels = draw_rail_scene(2 * seed)
        query, truth = draw_rail_scene(2 * seed + 1)
        support = segmenter.encode(support_image, support_labels == _RAIL_LABEL)
        mask_pairs.append((segmenter.segment(query, support).mask == 1, truth == _RAIL_LABEL))
    return _compute_pooled_iou(mask_pairs)


def measure_swapped_mask_iou(segmenter: Segmenter, episode_count: int) -> tuple[float, float]:
    """Segments scenes of two classes, with the same support image masked for each class in turn.

    Returns:
        The pooled IoU with the masked class, and with the other class. A model that ignores the support mask gets the
        same value for both.
    """
    target_pairs, distractor_pairs = [], []
    for seed in range(episode_count):
        rng = np.random.default_rng([4, seed])
        labels = (3 * rng.permutation(3)[:2] + rng.integers(1, 4, 2)).tolist()
        support_image, support_labels = cabin.draw_scene(cabin.CABIN_DESIGNS, labels, rng)
        query, truth = cabin.draw_scene(cabin.CABIN_DESIGNS, labels, rng)
        for target_label, distractor_label in (labels, labels[::-1]):
            support = segmenter.encode(support_image, support_labels == target_label)
            predicted = segmenter.segment(query, support).mask == 1
            target_pairs.append((predicted, truth == target_label))
            distractor_pairs.append((predicted, truth == distractor_label))
    return _compute_pooled_iou(target_pairs), _compute_pooled_iou(distractor_pairs)


def measure_bolt_detection(segmenter: Segmenter, seed: int) -> BoltDetectionResult:
    """Segments a 24-megapixel scene with ten bolts, from a support image with one."""
    support_image, support_labels = draw_bolt_scene(2 * seed, 1)
    support = segmenter.encode(support_image, support_labels == BOLT_LABEL)
    query, truth = draw_bolt_scene(2 * seed + 1, _BOLTS_PER_QUERY)
    start_time = time.perf_counter()
    predicted = segmenter.segment(query, support).mask == 1
    seconds = time.perf_counter() - start_time

    bolt_ids, bolt_count = components.label_components(truth == BOLT_LABEL)
    component_ids, component_count = components.label_components(predicted)
    detected_count = sum(predicted[bolt_ids == bolt_id].mean() >= 0.5 for bolt_id in range(1, bolt_count + 1))
    matched_count = len(np.unique(component_ids[predicted & (bolt_ids > 0)]))
    return BoltDetectionResult(int(detected_count), component_count - matched_count, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model")
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--bolt_queries", type=int, default=2)
    arguments = parser.parse_args()

    segmenter = Segmenter.load(arguments.model)
    print(f"4-pixel rail, synthetic, 1-shot: IoU {measure_rail_iou(segmenter, arguments.episodes):.2f}")
    target_iou, distractor_iou = measure_swapped_mask_iou(segmenter, arguments.episodes)
    print(f"Two objects, synthetic, 1-shot: IoU {target_iou:.2f} with the target, {distractor_iou:.2f} with the other")
    for seed in range(arguments.bolt_queries):
        result = measure_bolt_detection(segmenter, seed)
        print(
            f"20-pixel bolts in 6000 × 4000, synthetic: {result.detected_count} of {_BOLTS_PER_QUERY} detected, "
            f"{result.false_positive_count} false positives, {result.seconds:.0f} s"
        )
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")


if __name__ == "__main__":
    main()
