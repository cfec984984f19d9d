"""Trains one recipe without and with Model Doctor's treatments, on paired seeds, and writes DIR/doctor.md.

    python -m tools.experiments.doctor --config=RECIPE --out=DIR --data=TEST_DATA [--config.KEY=VALUE ...]

--config.KEY=VALUE flags are passed to `pcnet train`, and other unrecognized flags to `pcnet diagnose`.
"""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pcnet_jax.diagnosis.pixel_errors import ERROR_KINDS
from pcnet_jax.storage import files
from tools.experiments import commands
from tools.experiments.markdown import format_mean_and_std, format_table

# The content of a diagnosis.json.
type DiagnosisJson = Mapping[str, Any]

_CONTROL_ARM = "untreated"
# The authors' loss weights, converted from a sum over pixels to a mean.
_DEFAULT_ARMS = "boundary=13,category=1,boundary=13+category=1"


def _extract_metrics(diagnosis: DiagnosisJson) -> list[float]:
    """Returns the mIoU, followed by each kind of error as a percentage of the pixels."""
    return [diagnosis["miou"], *(100 * diagnosis[f"{kind}_pixels"] / diagnosis["pixels"] for kind in ERROR_KINDS)]


def format_results(
    base_diagnosis: DiagnosisJson | None, diagnoses_by_arm: Mapping[str, Sequence[DiagnosisJson]]
) -> str:
    """Returns a Markdown table with one row per arm, and each arm's paired difference from the control in parentheses.

    Args:
        base_diagnosis: the diagnosis of the model before fine-tuning, if the runs started from one.
        diagnoses_by_arm: each arm's diagnoses, in the same order of seeds. It must include the control arm.
    """
    # Each array has the shape (metrics, seeds).
    metrics_by_arm = {
        arm: np.transpose([_extract_metrics(diagnosis) for diagnosis in diagnoses])
        for arm, diagnoses in diagnoses_by_arm.items()
    }
    rows = []
    if base_diagnosis:
        rows.append(["before", *(f"{value:.2f}" for value in _extract_metrics(base_diagnosis))])
    for arm, metrics in metrics_by_arm.items():
        row = [arm]
        for values, control_values in zip(metrics, metrics_by_arm[_CONTROL_ARM], strict=True):
            cell = format_mean_and_std(values.tolist(), digits=2)
            if arm != _CONTROL_ARM:
                cell += f" ({format_mean_and_std((values - control_values).tolist(), digits=2, signed=True)})"
            row.append(cell)
        rows.append(row)
    header = ["Treatment", "mIoU", *(f"{kind.capitalize()} errors, % of pixels" for kind in ERROR_KINDS)]
    return format_table(header, rows)


def _train_and_diagnose(
    output_directory: Path, arm: str, seed: int, train_flags: Sequence[str], diagnose_flags: Sequence[str]
) -> DiagnosisJson:
    """Diagnoses the latest checkpoint, so that all arms are compared after the same number of steps."""
    directory = output_directory / f"{arm}-{seed}"
    treatment_flags = [] if arm == _CONTROL_ARM else [f"--config.treatments.{weight}" for weight in arm.split("+")]
    flags = [*train_flags, f"--config.seed={seed}", *treatment_flags]
    model_path = commands.train_and_export(directory, flags, checkpoint="latest")
    return commands.score_model("diagnose", model_path, directory / "diagnosis", diagnose_flags)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--base", type=Path, help="an export to fine-tune, or default; otherwise, train from scratch")
    parser.add_argument("--config", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--arms", default=_DEFAULT_ARMS, help=f"the loss weights to try (default: {_DEFAULT_ARMS})")
    parser.add_argument(
        "--seeds",
        type=commands.parse_int_list,
        default=[1, 2, 3],
        help="default: 1,2,3, because seed 0 would repeat the batches that --base was trained on",
    )
    arguments, other_flags = parser.parse_known_args(argv)
    config_flags, diagnose_flags = commands.split_config_flags(other_flags)

    base_diagnosis, train_flags = None, [f"--config={arguments.config}"]
    if arguments.base:
        base_diagnosis = commands.score_model("diagnose", arguments.base, arguments.out / "before", diagnose_flags)
        train_flags.append(f"--config.init_from={arguments.base}")
    train_flags += config_flags

    diagnoses_by_arm: dict[str, list[DiagnosisJson]] = {arm: [] for arm in (_CONTROL_ARM, *arguments.arms.split(","))}
    for seed in arguments.seeds:
        for arm, diagnoses in diagnoses_by_arm.items():
            diagnoses.append(_train_and_diagnose(arguments.out, arm, seed, train_flags, diagnose_flags))
    table = format_results(base_diagnosis, diagnoses_by_arm)
    files.write_bytes(arguments.out / "doctor.md", table.encode())
    print(table)


if __name__ == "__main__":
    main()
