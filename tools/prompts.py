"""Measures the IoU of `PromptSegmenter` on each image's largest object, from its box and from simulated clicks.

python -m tools.prompts --data=PATH [--image_size=N] [--examples=DRAWS]
python -m tools.prompts --bolts=N
"""

import argparse
import collections
import itertools
from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from pcnet_jax import Embedding, Outline, PromptSegmenter, Segmenter
from pcnet_jax.data.dataset import Dataset
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.evaluation.metrics import PixelCounts, compute_iou_scores, count_pixels
from pcnet_jax.inference.prompts.prompt_segmenter import IMAGE_SIZE
from pcnet_jax.structures import components
from pcnet_jax.structures.label_maps import IGNORE_INDEX
from tools.small_objects import BOLT_LABEL, draw_bolt_scene

_SHOTS = 5
_QUERIES_PER_SUPPORT = 8
_MIN_CLASS_PIXELS = 32
_MIN_IMAGES_PER_CLASS = _SHOTS + 2


def compute_iou(mask: np.ndarray, truth: np.ndarray, valid: np.ndarray | bool = True) -> float:
    """Returns the IoU of two boolean masks over the `valid` pixels, from 0 to 1."""
    return float(np.sum(mask & truth & valid) / max(1, np.sum((mask | truth) & valid)))


def find_next_click(mask: np.ndarray, truth: np.ndarray, valid: np.ndarray | bool = True) -> tuple[int, int]:
    """Returns the (x, y) of the wrong pixel that is farthest from its error region's boundary.

    This is the standard click simulation of interactive segmentation benchmarks.
    """
    false_negatives, false_positives = truth & ~mask & valid, mask & ~truth & valid
    # The padding makes the image's border a boundary.
    distances = [
        ndimage.distance_transform_edt(np.pad(errors, 1))[1:-1, 1:-1] for errors in (false_negatives, false_positives)
    ]
    y, x = np.unravel_index(np.maximum(*distances).argmax(), truth.shape)
    return int(x), int(y)


def _simulate_clicks(sam: PromptSegmenter, image: Embedding, truth: np.ndarray, valid: np.ndarray) -> Iterator[Outline]:
    """Yields the prediction after each additional click, indefinitely."""
    points, point_labels, outline = [], [], None
    while True:
        x, y = find_next_click(outline.mask if outline else np.zeros_like(truth), truth, valid)
        points.append((x, y))
        point_labels.append(int(truth[y, x]))
        outline = sam.segment(image, points=points, labels=point_labels, logits=outline.logits if outline else None)
        yield outline


def _print_object_scores(sam: PromptSegmenter, dataset: Dataset, max_image_count: int) -> None:
    samples = [sample for sample in dataset.samples if sample.class_areas][:max_image_count]
    box_ious, click_ious = [], []
    for sample in samples:
        pixels, labels = sample.read()
        instances = (components.find_largest_component(labels == label) for label in sample.class_areas)
        target = max(instances, key=lambda instance: instance.area)
        image, truth, valid = sam.embed(pixels), target.mask, labels != IGNORE_INDEX
        box_ious.append(compute_iou(sam.segment(image, box=target.box).mask, truth, valid))
        outlines = list(itertools.islice(_simulate_clicks(sam, image, truth, valid), 5))
        click_ious.append([compute_iou(outlines[click_count - 1].mask, truth, valid) for click_count in (1, 3, 5)])
    click_means = ", ".join(f"{iou:.3f}" for iou in np.mean(click_ious, axis=0))
    print(f"{len(samples)} objects. IoU from a box {np.mean(box_ious):.3f}; from 1, 3 and 5 clicks {click_means}")


def _print_bolt_scores(sam: PromptSegmenter, bolt_count: int) -> None:
    pixels, labels = draw_bolt_scene(1, bolt_count)
    image, ious = sam.embed(pixels), []
    for bolt in components.find_components(labels == BOLT_LABEL):
        center = np.reshape(bolt.box, (2, 2)).mean(axis=0)
        ious.append(compute_iou(sam.segment(image, points=[center]).mask, bolt.mask))
    print(f"{len(ious)} synthetic bolts, one click each: mean IoU {np.mean(ious):.2f}, minimum {min(ious):.2f}")


def _derive_support_masks(sam: PromptSegmenter, pixels: np.ndarray, truth: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the true mask, SAM's masks for the boxes of its components, and those boxes filled."""
    outlined, filled = np.zeros_like(truth), np.zeros_like(truth)
    for component in components.find_components(truth):
        box = component.bounds
        outlined[box.slices] |= sam.segment(pixels, box=box.xyxy).mask[box.slices]
        filled[box.slices] = True
    return {"true masks": truth, "outlined boxes": outlined, "filled boxes": filled}


def _print_support_mask_scores(sam: PromptSegmenter, dataset: Dataset, support_count: int) -> None:
    """Prints the default model's 5-shot mIoU with each variant of the support masks."""
    segmenter, rng = Segmenter.load(adapt=False, feature_cache_gb=4), np.random.default_rng(1)
    indices_by_label = dataset.group_samples_by_class(_MIN_CLASS_PIXELS)
    usable_labels = [label for label, indices in indices_by_label.items() if len(indices) >= _MIN_IMAGES_PER_CLASS]
    class_names: list[str] = []
    counts_by_variant: dict[str, list[PixelCounts]] = collections.defaultdict(list)
    for label in itertools.islice(itertools.cycle(usable_labels), support_count):
        indices = rng.permutation(indices_by_label[label])[: _SHOTS + _QUERIES_PER_SUPPORT].tolist()
        pairs = [dataset.samples[index].read() for index in indices]
        examples, queries = pairs[:_SHOTS], pairs[_SHOTS:]
        class_names += [dataset.get_qualified_name(label)] * len(queries)
        example_masks = [_derive_support_masks(sam, pixels, labels == label) for pixels, labels in examples]
        for variant in example_masks[0]:
            support = segmenter.encode([pixels for pixels, _ in examples], [masks[variant] for masks in example_masks])
            for pixels, labels in queries:
                mask = segmenter.segment(pixels, support).mask > 0
                counts_by_variant[variant].append(count_pixels(mask, labels, label))
    for variant, counts in counts_by_variant.items():
        print(f"{_SHOTS}-shot mIoU from {variant}: {compute_iou_scores(class_names, np.array(counts)).miou:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data")
    parser.add_argument("--image_size", type=int, default=IMAGE_SIZE)
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument(
        "--bolts", type=int, default=0, help="instead, click this many 20-pixel bolts in a 24-megapixel scene"
    )
    parser.add_argument("--examples", type=int, help="instead, score this many 5-shot support sets labelled with boxes")
    arguments = parser.parse_args()

    sam = PromptSegmenter.load(image_size=arguments.image_size)
    if arguments.bolts:
        _print_bolt_scores(sam, arguments.bolts)
    elif arguments.examples:
        _print_support_mask_scores(sam, load_dataset(arguments.data), arguments.examples)
    else:
        _print_object_scores(sam, load_dataset(arguments.data), arguments.images)


if __name__ == "__main__":
    main()
