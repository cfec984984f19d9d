"""Formats an evaluation report as lines of text for the terminal."""

from collections.abc import Iterator

from pcnet_jax.errors import format_truncated_list
from pcnet_jax.evaluation.fixed_support import FixedSupportScores
from pcnet_jax.evaluation.metrics import IouScores
from pcnet_jax.evaluation.report import EpisodicReport, EvaluationReport, FixedSupportReport, ReportHeader


def format_scores(report: EvaluationReport) -> Iterator[str]:
    """Yields a line that names the dataset, and then the scores."""
    yield f"{report.header.title}, {len(report.header.dataset.samples)} images"
    if isinstance(report, EpisodicReport):
        yield from _format_episodic_scores(report)
    else:
        yield from _format_fixed_support_scores(report)


def format_caveats(report: EvaluationReport) -> Iterator[str]:
    """Yields lines about evaluated classes that the model was trained on, and about anything that was not evaluated."""
    if report.header.trained_classes:
        trained_classes = format_truncated_list(report.header.trained_classes, 10)
        yield f"The model was trained on {trained_classes}, so those are not few-shot scores."
    for reason, names in report.left_out.items():
        if names:
            yield f"Left out, {reason.replace('_', ' ')}: {format_truncated_list(names)}."


def _format_shots(shots: int, header: ReportHeader) -> str:
    if shots == 0:
        return "Supervised"
    if shots == 1:  # Adaptation needs at least two support images.
        return "1-shot"
    is_adaptation_enabled = header.model_settings and header.model_settings["adapt"]
    return f"{shots}-shot, adaptation {'on' if is_adaptation_enabled else 'off'}"


def _format_iou(scores: IouScores | FixedSupportScores, miou_interval: list[float] | None) -> str:
    interval = "95%: {:.1f} to {:.1f}".format(*miou_interval) if miou_interval else "too few images for an interval"
    return f"mIoU {scores.miou:.1f} ({interval})  FB-IoU {scores.fb_iou:.1f}"


def _format_episodic_scores(report: EpisodicReport) -> Iterator[str]:
    for result in report.results:
        for fold_result in result.folds:
            yield f"  fold {fold_result.fold}: {_format_iou(fold_result.scores, fold_result.miou_interval)}"
        yield f"{_format_shots(result.shots, report.header)}: {_format_iou(result.scores, result.miou_interval)}"


def _format_fixed_support_scores(report: FixedSupportReport) -> Iterator[str]:
    scores = report.result.scores
    rates = {"false alarm rate": scores.errors.false_alarm_rate, "miss rate": scores.errors.miss_rate}
    rate_text = "".join(f"  {name} {rate:.1f}%" for name, rate in rates.items() if rate is not None)
    yield f"{_format_shots(report.shots, report.header)}: {_format_iou(scores, report.result.miou_interval)}{rate_text}"
    for name, errors in scores.class_errors.items():
        yield f"  {name}: {errors}"
    yield f"  Images, regardless of class: {scores.class_agnostic_errors}"
    yield "  Threshold   mIoU  Images missed  Images flagged"
    for threshold, sweep_scores in report.result.sweep.items():
        errors = sweep_scores.class_agnostic_errors
        yield f"  {threshold:9}  {sweep_scores.miou:5.1f}  {errors.misses:13}  {errors.false_alarms:14}"
