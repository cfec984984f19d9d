"""Times workloads in interleaved rounds. Each runs in a separate process, so that its peak memory can be measured."""

import concurrent.futures
import contextlib
import functools
import importlib
import multiprocessing
import re
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

# The work to time. It must block until its result is ready.
type Workload = Callable[[], Any]
# A picklable function that does a workload's untimed setup and returns the workload.
type WorkloadFactory = Callable[[], Workload]

_process_workload: Workload  # Assigned only in a workload's subprocess.


class Measurement(NamedTuple):
    seconds: float
    peak_gigabytes: float


def _prepare_torch_workload(function_name: str, *arguments: Any) -> Workload:
    # This runs in the workload's subprocess, so that no other process imports PyTorch.
    return getattr(importlib.import_module("tools.benchmark.torch_workloads"), function_name)(*arguments)


def build_comparison(
    prepare_fn: Callable[..., Workload], arguments: Sequence[Any], torch_modes: Sequence[str]
) -> dict[str, WorkloadFactory]:
    """Returns the factories of a JAX workload and of its PyTorch equivalents, by title, with JAX first.

    Args:
        prepare_fn: a function of `jax_workloads`. `torch_workloads` must have one of the same name.
        arguments: the arguments of both functions.
        torch_modes: the modes to run PyTorch in; see `torch_workloads`.
    """
    factories: dict[str, WorkloadFactory] = {"JAX": functools.partial(prepare_fn, *arguments)}
    for mode in torch_modes:
        factories[f"{mode} PyTorch"] = functools.partial(_prepare_torch_workload, prepare_fn.__name__, *arguments, mode)
    return factories


def _initialize_workload(factory: WorkloadFactory) -> None:
    """Builds this process's workload, and runs it once so that compilation is not timed."""
    global _process_workload
    _process_workload = factory()
    _process_workload()


def _time_workload() -> float:
    """Returns the seconds per call, averaged over at least 0.2 s so that an idle GPU has time to raise its clock."""
    call_count, seconds = timeit.Timer(_process_workload).autorange()
    return seconds / call_count


def _get_peak_gigabytes() -> float:
    """Returns this process's peak memory use: on the accelerator if there is one, and otherwise on the host."""
    torch, jax = sys.modules.get("torch"), sys.modules["jax"]
    if torch and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e9
    if memory_stats := jax.local_devices()[0].memory_stats():
        return memory_stats["peak_bytes_in_use"] / 1e9
    # getrusage would include the parent process's peak.
    peak_kibibytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return int(peak_kibibytes) * 1024 / 1e9


def _create_subprocess() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def measure_in_subprocess(workload: Workload) -> Measurement:
    """Runs a picklable workload once in a new process. The time includes starting the process."""
    with _create_subprocess() as executor:
        start_time = time.perf_counter()
        executor.submit(workload).result()
        return Measurement(time.perf_counter() - start_time, executor.submit(_get_peak_gigabytes).result())


class InterleavedBenchmark:
    """Workloads that are timed in alternation, so that a change in the machine's speed affects all of them equally.

    The constructor starts each workload's setup and first call in the background.
    """

    def __init__(self, factories: Mapping[str, WorkloadFactory]) -> None:
        self._executors = {name: _create_subprocess() for name in factories}
        self._initializations = [
            self._executors[name].submit(_initialize_workload, factory) for name, factory in factories.items()
        ]

    def wait_until_ready(self) -> None:
        concurrent.futures.wait(self._initializations)

    def measure(self, round_count: int) -> dict[str, Measurement]:
        """Returns each workload's median time over `round_count` rounds and its peak memory, and ends the processes."""
        with contextlib.ExitStack() as stack:
            for executor in self._executors.values():
                stack.enter_context(executor)
            for initialization in self._initializations:
                initialization.result()
            seconds: dict[str, list[float]] = {name: [] for name in self._executors}
            for _ in range(round_count):
                for name, executor in self._executors.items():
                    seconds[name].append(executor.submit(_time_workload).result())
            return {
                name: Measurement(statistics.median(seconds[name]), executor.submit(_get_peak_gigabytes).result())
                for name, executor in self._executors.items()
            }


def print_comparison(title: str, factories: Mapping[str, WorkloadFactory], round_count: int) -> None:
    """Prints each workload's median time, its ratio to the first workload's time, and its peak memory."""
    measurements = InterleavedBenchmark(factories).measure(round_count)
    baseline_seconds = next(iter(measurements.values())).seconds
    print(title)
    for name, (seconds, peak_gigabytes) in measurements.items():
        print(f"  {name}: {seconds:.3g} s ({seconds / baseline_seconds:.2f}×), {peak_gigabytes:.1f} GB", flush=True)
