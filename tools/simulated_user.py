"""Counts the clicks that a simulated annotator needs in `pcnet label`, with and without the model's suggestions.

python -m tools.simulated_user --data=PATH [--name=CLASS] [--photos=40]

An image's target IoU is what three SAM clicks per object achieve on it, capped at the mean of that over all images. The
annotator clicks the center of the largest error until the image reaches its target. Deleting an object counts as a
click, and confirming does not. Without --name, all classes are merged into one.
"""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from pcnet_jax import PcnetError, PromptSegmenter, Segmenter
from pcnet_jax.app.annotations import ImageAnnotations
from pcnet_jax.app.edits import Edit
from pcnet_jax.app.label_store import LabelStore
from pcnet_jax.app.model_service import ModelService
from pcnet_jax.app.workspace import Workspace
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.structures import components
from pcnet_jax.structures.label_maps import IGNORE_INDEX
from tools.prompts import compute_iou, find_next_click

_CLASS_NAME = "object"
_CLICKS_PER_OBJECT = 3
_MIN_OBJECT_AREA = 100
_THRESHOLD_PERCENT = 50
# The uncertainty ranking is evaluated once this many images are confirmed.
_UNCERTAINTY_CHECK_INDEX = 5


class AnnotationState(NamedTuple):
    """An image's annotations, and their IoU with the ground truth, after `click_count` clicks."""

    click_count: int
    iou: float
    annotations: ImageAnnotations


class SimulatedAnnotator:
    """Corrects the annotations of one image, using its ground truth."""

    def __init__(self, workspace: Workspace, image_index: int, truth: np.ndarray, valid: np.ndarray) -> None:
        self._workspace, self._image_index, self._truth, self._valid = workspace, image_index, truth, valid
        # Parts that are separated only by ignored pixels belong to one object.
        bridging_pixels = ~valid & ndimage.binary_dilation(truth, iterations=2)
        component_ids, _ = components.label_components(truth | bridging_pixels)
        self._object_ids = component_ids * truth
        object_areas = np.bincount(self._object_ids.ravel())[1:]
        self.max_click_count = _CLICKS_PER_OBJECT * max(1, int(np.sum(object_areas >= _MIN_OBJECT_AREA)))

    def compute_iou(self, annotations: ImageAnnotations) -> float:
        return compute_iou(_to_binary_mask(annotations), self._truth, self._valid)

    def simulate_clicks(self, annotations: ImageAnnotations) -> Iterator[AnnotationState]:
        """Yields the initial state, and then the state after each of `max_click_count` clicks."""
        yield AnnotationState(0, self.compute_iou(annotations), annotations)
        for click_count in range(1, self.max_click_count + 1):
            # A click has no effect if the app rejects it, or if there is no error left to click.
            with contextlib.suppress(PcnetError, StopIteration):
                edit = self._choose_edit(annotations)
                annotations, _ = self._workspace.preview_edit(self._image_index, annotations, edit)
            yield AnnotationState(click_count, self.compute_iou(annotations), annotations)

    def _choose_edit(self, annotations: ImageAnnotations) -> Edit:
        x, y = find_next_click(_to_binary_mask(annotations), self._truth, self._valid)
        if self._truth[y, x]:
            return self._correct_false_negative(annotations, x, y)
        return self._correct_false_positive(annotations, x, y)

    def _correct_false_negative(self, annotations: ImageAnnotations, x: int, y: int) -> Edit:
        """Extends the instance that covers most of the clicked object, or starts one if none covers over 5%."""
        object_mask = self._object_ids == self._object_ids[y, x]
        overlaps = {
            instance.id: int(np.sum(object_mask[instance.bounds.slices] & instance.cropped_mask))
            for instance in annotations.instances
        }
        best_id = max(overlaps, key=overlaps.__getitem__, default=None)
        has_instance = best_id is not None and overlaps[best_id] > 0.05 * object_mask.sum()
        return Edit(
            version="",
            name=_CLASS_NAME,
            action="add" if has_instance else "outline",
            selected=best_id,
            points=((x, y),),
        )

    def _correct_false_positive(self, annotations: ImageAnnotations, x: int, y: int) -> Edit:
        """Deletes the clicked instance if its precision is too low, and otherwise removes the clicked part."""
        instance = next(instance for instance in annotations.instances if instance.mask[y, x])
        min_precision = 0.5 if instance.id in annotations.suggested_ids else 0.02
        is_spurious = self._truth[instance.mask].mean() < min_precision
        return Edit(
            version="",
            name=_CLASS_NAME,
            action="delete" if is_spurious else "remove",
            selected=instance.id,
            points=((x, y),),
        )


def _to_binary_mask(annotations: ImageAnnotations) -> np.ndarray:
    return annotations.to_label_map({_CLASS_NAME: 1}) > 0


def _wait_for_suggestion(workspace: Workspace, image_index: int) -> ImageAnnotations:
    workspace.scheduler.prioritize_images(active_indices=[image_index])
    while workspace.get_confirmed_classes() and not workspace.scheduler.has_current_suggestion(image_index):
        time.sleep(0.05)
    return workspace.open_image(image_index, _THRESHOLD_PERCENT).annotations


def _measure_uncertainty_lift(workspace: Workspace, annotators: Sequence[SimulatedAnnotator]) -> float:
    """Returns the overlap between the most uncertain 20% and the worst 20% of the suggestions, relative to chance."""
    indices = range(_UNCERTAINTY_CHECK_INDEX, len(annotators))
    ious = [annotators[index].compute_iou(_wait_for_suggestion(workspace, index)) for index in indices]
    uncertainties = np.array([workspace.scheduler.suggestions[index].uncertainty for index in indices])
    quintile_size = max(1, round(len(indices) / 5))
    overlap = np.intersect1d(np.argsort(ious)[:quintile_size], np.argsort(-uncertainties)[:quintile_size])
    return len(overlap) * len(indices) / quintile_size**2


def _correct_suggestion(
    annotator: SimulatedAnnotator, suggestion: ImageAnnotations, target_iou: float, manual_result: AnnotationState
) -> AnnotationState:
    """Clicks until `target_iou` is reached. If it is not, deletes every instance and annotates the image manually."""
    for state in annotator.simulate_clicks(suggestion):
        if state.iou >= target_iou:
            return state
    wasted_click_count = state.click_count + len(state.annotations.instances)
    return manual_result._replace(click_count=wasted_click_count + manual_result.click_count)


def simulate_session(workspace: Workspace, annotators: Sequence[SimulatedAnnotator]) -> None:
    """Annotates every image manually, then again in order with suggestions, and prints the click counts."""
    manual_histories = []
    for index, annotator in enumerate(annotators):
        image_shape = workspace.open_image(index, _THRESHOLD_PERCENT).annotations.image_shape
        manual_histories.append(list(annotator.simulate_clicks(ImageAnnotations(image_shape))))
    mean_final_iou = float(np.mean([history[-1].iou for history in manual_histories]))

    manual_results, assisted_results = [], []
    for index, (annotator, history) in enumerate(zip(annotators, manual_histories, strict=True)):
        if index == _UNCERTAINTY_CHECK_INDEX:
            lift = _measure_uncertainty_lift(workspace, annotators)
            print(f"The most uncertain 20% of suggestions contain {lift:.1f} times as many of the worst 20% as chance.")
        target_iou = min(mean_final_iou, history[-1].iou)
        manual_result = next(state for state in history if state.iou >= target_iou)
        suggestion = _wait_for_suggestion(workspace, index)
        assisted_result = _correct_suggestion(annotator, suggestion, target_iou, manual_result)
        manual_results.append(manual_result)
        assisted_results.append(assisted_result)
        workspace.store.write(workspace.names[index], assisted_result.annotations.confirm())
        workspace.scheduler.notify_labels_changed()

    max_click_count = sum(annotator.max_click_count for annotator in annotators)
    print(f"{len(annotators)} images. Three clicks per object: {max_click_count} clicks, IoU {mean_final_iou:.3f}.")
    for title, results in (("Without suggestions", manual_results), ("With suggestions", assisted_results)):
        click_count = sum(result.click_count for result in results)
        print(f"{title}: {click_count} clicks, IoU {np.mean([result.iou for result in results]):.3f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--name", help="the class to annotate")
    parser.add_argument("--photos", dest="image_count", type=int, default=40, help="the number of images")
    arguments = parser.parse_args()

    dataset = load_dataset(arguments.data)
    target_labels = dataset.find_labels(arguments.name) if arguments.name else set(dataset.classes)
    order = np.random.default_rng(0).permutation(len(dataset.samples)).tolist()
    shuffled_samples = (dataset.samples[index] for index in order)
    samples = [sample for sample in shuffled_samples if target_labels & sample.class_areas.keys()]
    samples = samples[: arguments.image_count]
    image_paths = {str(index): Path(str(sample.image_file)) for index, sample in enumerate(samples)}

    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.closing(LabelStore(Path(directory), image_paths)) as store,
    ):
        models = ModelService(
            list(image_paths.values()), PromptSegmenter.load, lambda: Segmenter.load(feature_cache_gb=4)
        )
        workspace = Workspace(list(image_paths), store, models)
        store.add_class(_CLASS_NAME)
        workspace.scheduler.start()
        annotators = []
        for index, sample in enumerate(samples):
            _, labels = sample.read()
            truth = np.isin(labels, list(target_labels))
            annotators.append(SimulatedAnnotator(workspace, index, truth, labels != IGNORE_INDEX))
        simulate_session(workspace, annotators)
        workspace.scheduler.close()


if __name__ == "__main__":
    main()
