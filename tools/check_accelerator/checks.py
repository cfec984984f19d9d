"""Runs checks, and records each outcome as a row of the results table."""

import sys
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from typing import Literal, NamedTuple

# Returns the details for the table, or raises an exception if the check fails.
type CheckFunction = Callable[[], str]


class CheckResult(NamedTuple):
    """One row of the table. A benchmark is "timed" rather than "passed", because its speed depends on the hardware."""

    title: str
    status: Literal["passed", "timed", "FAILED"]
    details: str


def run_check(title: str, check: CheckFunction, success_status: Literal["passed", "timed"] = "passed") -> CheckResult:
    """Runs `check` and logs its result. An exception becomes a failed result, so that one run reports all failures."""
    try:
        result = CheckResult(title, success_status, check())
    except Exception as error:
        traceback.print_exception(error)
        result = CheckResult(title, "FAILED", f"{type(error).__name__}: {error}".splitlines()[0])
    print(*result, sep=": ", file=sys.stderr, flush=True)
    return result


def start_checks(executor: Executor, checks: Mapping[str, CheckFunction]) -> Callable[[], list[CheckResult]]:
    """Submits the checks, which are keyed by title, and returns a function that waits for their results."""
    futures = [executor.submit(run_check, title, check) for title, check in checks.items()]
    return lambda: [future.result() for future in futures]
