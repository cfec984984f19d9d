"""The diagnosis report: diagnosis.json, diagnosis.html and the summary for the terminal."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from pcnet_jax.diagnosis.analysis import ErrorAnalysis, analyze_errors
from pcnet_jax.diagnosis.cases import CaseSource
from pcnet_jax.diagnosis.page import render_page
from pcnet_jax.diagnosis.tuning import TuningResult
from pcnet_jax.evaluation.report import ReportHeader
from pcnet_jax.storage import files


class DiagnosisReport(NamedTuple):
    """The content of a diagnosis. `subject` says where the predictions come from."""

    header: ReportHeader
    subject: str
    analysis: ErrorAnalysis
    tuning: TuningResult | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            **self.header.to_json(),
            "subject": self.subject,
            **self.analysis.to_json(),
            "cures": self.tuning.to_json() if self.tuning else None,
        }


def build_report(source: CaseSource) -> DiagnosisReport:
    """Runs and analyzes all cases of `source`, with a progress bar."""
    cases = tqdm(source.cases, unit="case", leave=False, disable=None)
    return DiagnosisReport(source.header, source.subject, analyze_errors(cases, source.header.dataset.classes))


def write_report(report: DiagnosisReport, output_directory: Path) -> Path:
    """Writes diagnosis.json and diagnosis.html, and returns the path of the page."""
    document = report.to_json()
    files.write_json(output_directory / "diagnosis.json", document)
    page_path = output_directory / "diagnosis.html"
    files.write_bytes(page_path, render_page(document, report.analysis.failure_cases))
    return page_path


def format_error_summary(report: DiagnosisReport) -> Iterator[str]:
    """Yields lines with the mIoU and the cost of each kind of error."""
    analysis = report.analysis
    yield f"{report.header.title}: mIoU {analysis.miou:.1f}"
    for kind, gain in analysis.miou_gain.items():
        yield f"  {analysis.error_pixels[kind]:,} pixels of {kind} error cost {gain:.1f} points"


def format_tuning_summary(tuning: TuningResult) -> Iterator[str]:
    """Yields lines with the gain and the command of each candidate."""
    yield f"Cures, scored on {len(tuning.held_out_names)} held-out images (mIoU {tuning.baseline_miou:.1f}):"
    for candidate in tuning.candidates:
        low, high = candidate.gain_interval
        verdict = "helps" if candidate.is_significant else "no significant gain"
        yield f"  {candidate.gain:+.1f} (95%: {low:+.1f} to {high:+.1f}), {verdict}: {candidate.description}"
        yield f"    {candidate.command}"
