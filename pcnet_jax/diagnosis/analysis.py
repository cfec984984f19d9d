"""Reduces cases to error statistics: in total, by class and by object size."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pcnet_jax.diagnosis.cases import DiagnosisCase
from pcnet_jax.diagnosis.failure_cases import FailureCase, FailureCaseRanking
from pcnet_jax.diagnosis.pixel_errors import (
    ERROR_KINDS,
    ClassErrorCounts,
    ErrorAccumulator,
    ErrorKind,
    SizeErrorCounts,
    classify_errors,
)
from pcnet_jax.evaluation.metrics import compute_iou_percent


class ClassConfusion(NamedTuple):
    """The number of pixels that are confused with another class. `class_name` is None for the background."""

    class_name: str | None
    pixel_count: int

    def to_json(self) -> dict[str, Any]:
        return {"class": self.class_name, "pixels": self.pixel_count}


class ClassAnalysis(NamedTuple):
    """The errors of one class. IoU values are in percent.

    Attributes:
        name: the class name.
        iou: the IoU of the masks.
        boundary_iou: the IoU of the masks' inner boundary bands.
        error_pixels: the false negatives plus the false positives, by kind of error.
        corrected_iou: the IoU that would result from correcting all errors of each kind.
        missed_as: the predicted classes of the false negatives that are category errors, most frequent first.
        marked_on: the true classes of the false positives that are category errors, most frequent first.
    """

    name: str
    iou: float
    boundary_iou: float
    error_pixels: Mapping[ErrorKind, int]
    corrected_iou: Mapping[ErrorKind, float]
    missed_as: Sequence[ClassConfusion]
    marked_on: Sequence[ClassConfusion]

    def to_json(self) -> dict[str, Any]:
        return {
            "class": self.name,
            "iou": self.iou,
            "boundary_iou": self.boundary_iou,
            **_serialize_error_pixels(self.error_pixels),
            **{f"iou_without_{kind}_errors": iou for kind, iou in self.corrected_iou.items()},
            "missed_as": [confusion.to_json() for confusion in self.missed_as],
            "marked_on": [confusion.to_json() for confusion in self.marked_on],
        }


class MeanCenterDistances(NamedTuple):
    """The mean cosine distance of correct and of misclassified features to their class center.

    `wrong` is None if no feature is misclassified. The fields are keys in diagnosis.json.
    """

    correct: float
    wrong: float | None


class ErrorAnalysis(NamedTuple):
    """The errors of all cases. IoU values are in percent.

    Attributes:
        case_count: the sum of the cases' weights.
        valid_pixels: the number of pixels that were scored.
        error_pixels: the number of wrong pixels, by kind of error.
        miou: the mean IoU of `classes`.
        boundary_iou: the mean boundary IoU of `classes`.
        miou_gain: the increase in mIoU that would result from correcting all errors of each kind.
        center_distances: the feature statistics, or None if no features are available.
        classes: the analysis of each class that is in the ground truth or the predictions.
        sizes: the counts for small, medium and large objects.
        failure_cases: the worst cases, in descending order of error fraction.
    """

    case_count: int
    valid_pixels: int
    error_pixels: Mapping[ErrorKind, int]
    miou: float
    boundary_iou: float
    miou_gain: Mapping[ErrorKind, float]
    center_distances: MeanCenterDistances | None
    classes: Sequence[ClassAnalysis]
    sizes: Mapping[str, SizeErrorCounts]
    failure_cases: Sequence[FailureCase]

    @property
    def dominant_error_kind(self) -> ErrorKind | None:
        """The kind of error that costs more mIoU, or None if neither costs any."""
        kind = max(ERROR_KINDS, key=self.miou_gain.__getitem__)
        return kind if self.miou_gain[kind] > 0 else None

    def to_json(self) -> dict[str, Any]:
        return {
            "cases": self.case_count,
            "pixels": self.valid_pixels,
            **_serialize_error_pixels(self.error_pixels),
            "miou": self.miou,
            "boundary_iou": self.boundary_iou,
            "miou_gain": self.miou_gain,
            "treatment": {"kind": self.dominant_error_kind} if self.dominant_error_kind else None,
            "centre_distance": self.center_distances._asdict() if self.center_distances else None,
            "classes": [class_analysis.to_json() for class_analysis in self.classes],
            "sizes": {size: _serialize_size_counts(counts) for size, counts in self.sizes.items()},
            "worst": [{"case": case.name, **_serialize_error_pixels(case.error_pixels)} for case in self.failure_cases],
        }


def _serialize_error_pixels(error_pixels: Mapping[ErrorKind, int]) -> dict[str, int]:
    return {f"{kind}_pixels": error_pixels[kind] for kind in ERROR_KINDS}


def _serialize_size_counts(counts: SizeErrorCounts) -> dict[str, int]:
    return {"objects": counts.object_count, "pixels": counts.true_pixels} | _serialize_error_pixels(counts.error_pixels)


def analyze_errors(cases: Iterable[DiagnosisCase], class_names: Mapping[int, str]) -> ErrorAnalysis:
    """Classifies and counts the wrong pixels of `cases`, in one pass. `class_names` is keyed by label."""
    totals, ranking = ErrorAccumulator(), FailureCaseRanking()
    case_count, distance_sums = 0, np.zeros((2, 2))
    for case in cases:
        errors = classify_errors(case.truth, case.predicted, case.evaluated_labels)
        totals.add_image(case.truth, case.predicted, case.evaluated_labels, errors, case.weight)
        ranking.add_case(case, errors)
        case_count += case.weight
        if case.distance_sums is not None:
            distance_sums += case.weight * case.distance_sums

    classes = [
        _analyze_class(name, totals.by_label[label], class_names)
        for label, name in class_names.items()
        if totals.by_label[label].union
    ]
    miou = _average_ious([analysis.iou for analysis in classes])
    miou_gain = {
        kind: _average_ious([analysis.corrected_iou[kind] for analysis in classes]) - miou for kind in ERROR_KINDS
    }
    correct_distance, wrong_distance = (float(total / count) if count else None for total, count in distance_sums)
    return ErrorAnalysis(
        case_count=case_count,
        valid_pixels=totals.valid_pixels,
        error_pixels=totals.error_pixels,
        miou=miou,
        boundary_iou=_average_ious([analysis.boundary_iou for analysis in classes]),
        miou_gain=miou_gain,
        center_distances=None if correct_distance is None else MeanCenterDistances(correct_distance, wrong_distance),
        classes=classes,
        sizes=totals.by_size,
        failure_cases=ranking.cases,
    )


def _average_ious(ious: Sequence[float]) -> float:
    return float(np.mean(ious)) if ious else 100.0


def _analyze_class(name: str, counts: ClassErrorCounts, class_names: Mapping[int, str]) -> ClassAnalysis:
    def list_confusions(pixel_counts: Counter[int]) -> list[ClassConfusion]:
        return [ClassConfusion(class_names.get(label), count) for label, count in pixel_counts.most_common()]

    # A corrected false negative joins the intersection, and a corrected false positive leaves the union.
    corrected_iou = {
        kind: compute_iou_percent(
            counts.true_positives + counts.false_negatives[kind], counts.union - counts.false_positives[kind]
        )
        for kind in ERROR_KINDS
    }
    return ClassAnalysis(
        name=name,
        iou=compute_iou_percent(counts.true_positives, counts.union),
        boundary_iou=compute_iou_percent(counts.band_intersection, counts.band_union),
        error_pixels={kind: counts.false_negatives[kind] + counts.false_positives[kind] for kind in ERROR_KINDS},
        corrected_iou=corrected_iou,
        missed_as=list_confusions(counts.missed_as),
        marked_on=list_confusions(counts.marked_on),
    )
