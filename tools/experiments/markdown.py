"""Formats experiment results as Markdown."""

import statistics
from collections.abc import Iterable, Sequence


def format_mean_and_std(values: Sequence[float], digits: int = 1, signed: bool = False) -> str:
    """Returns "mean ± sample standard deviation", or only the mean for one value. `signed` adds a plus sign."""
    mean = f"{statistics.mean(values):{'+' if signed else ''}.{digits}f}"
    return f"{mean} ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else mean


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    header_line, *row_lines = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    separator_line = "|" + "---|" * len(header)
    return "\n".join([header_line, separator_line, *row_lines]) + "\n"
