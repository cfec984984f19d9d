"""Formats and plots the results of a PCNet experiment, and tests the paper's claims against them."""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from scipy import stats

from tools.experiments.markdown import format_mean_and_std, format_table
from tools.experiments.published import CLAIMS, PUBLISHED_MIOU, Condition


class ConditionScores(NamedTuple):
    """The scores of one condition, in percent, and its speed if that was measured."""

    miou: Float[np.ndarray, "seeds folds"]
    fb_iou: Float[np.ndarray, "seeds folds"]
    episodes_per_second: float | None = None


def classify_gains(gains: Float[np.ndarray, "seeds folds"]) -> str:
    """Returns the verdict on a claim, by a two-sided paired t-test at the 5% level.

    The samples are the seeds' mean gains or, with one seed, the folds' gains.

    Returns:
        "held", "failed", "within noise" or "too few runs".
    """
    samples = gains.mean(axis=1) if len(gains) > 1 else gains[0]
    if len(samples) < 2:
        return "too few runs"
    if abs(samples.mean()) <= stats.t.ppf(0.975, len(samples) - 1) * stats.sem(samples):
        return "within noise"
    return "held" if samples.mean() > 0 else "failed"


def list_caveats(condition: Condition, scores_json: Mapping[str, Any]) -> Iterator[str]:
    """Yields the reasons why a condition's score is not directly comparable with the others."""
    if scores_json["trained_on"]:
        yield f"The {condition.variant} trained on classes that are scored."
    if omitted_classes := scores_json["left_out"].get("classes_with_too_few_images"):
        yield (
            f"{condition.shots}-shot scores leave out {len(omitted_classes)} of a fold's classes, which have too few "
            "test images."
        )


def _format_over_seeds(values: Float[np.ndarray, "seeds folds"], signed: bool = False) -> str:
    return format_mean_and_std(values.mean(axis=1).tolist(), signed=signed)


def format_score_table(experiment: str, folds: Sequence[int], results: Mapping[Condition, ConditionScores]) -> str:
    """Returns a Markdown table of each condition's scores and the paper's."""
    rows = []
    for condition, scores in results.items():
        published_miou = PUBLISHED_MIOU[experiment].get(condition)
        rows.append(
            [
                condition.title,
                *(f"{fold_miou:.1f}" for fold_miou in scores.miou.mean(axis=0)),
                _format_over_seeds(scores.miou),
                _format_over_seeds(scores.fb_iou),
                f"{scores.episodes_per_second:.2f}" if scores.episodes_per_second else "",
                f"{published_miou:.2f}" if published_miou else "",
            ]
        )
    header = ["Model", *(f"Fold {fold}" for fold in folds), "mIoU", "FB-IoU", "Episodes per second", "The paper's mIoU"]
    return format_table(header, rows)


def format_claim_table(experiment: str, results: Mapping[Condition, ConditionScores]) -> str:
    """Returns a Markdown table of the verdict on each claim whose two conditions were run."""
    rows = []
    for better, worse in CLAIMS[experiment]:
        if better in results and worse in results:
            gains = results[better].miou - results[worse].miou
            claim = f"{better.title} beats {worse.title}"
            rows.append([claim, _format_over_seeds(gains, signed=True), classify_gains(gains)])
    return format_table(["Claim", "Gain in mIoU", "Verdict"], rows)


def plot_results(experiment: str, title: str, results: Mapping[Condition, ConditionScores]) -> bytes:
    """Returns a PNG bar chart of each condition's mIoU, with markers for each seed and for the paper's value."""
    figure = Figure(figsize=(7, 1.6 + 0.4 * len(results)), layout="constrained")
    axes = figure.subplots()
    for index, (condition, scores) in enumerate(results.items()):
        axes.barh(index, scores.miou.mean(), color="#9ecae1", label="mean")
        axes.plot(scores.miou.mean(axis=1), [index] * len(scores.miou), ".", color="#08519c", label="each seed")
        if published_miou := PUBLISHED_MIOU[experiment].get(condition):
            axes.plot(published_miou, index, "D", color="#d55e00", label="the paper, on SS-9i")
    axes.set_yticks(range(len(results)), [condition.title for condition in results])
    axes.set_title(title, parse_math=False)
    axes.set_xlabel("mIoU")
    axes.invert_yaxis()
    handles_by_label = {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(
        handles_by_label.values(), handles_by_label.keys(), loc="outside lower center", ncols=3, frameon=False
    )
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()
