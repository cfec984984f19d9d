"""Shards a job's images across its hosts, which then write to one results directory without synchronizing."""

import contextlib
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, cast

import jax

from pcnet_jax.batch.reports.output_options import OutputOptions
from pcnet_jax.batch.state.records import ResultRecord
from pcnet_jax.batch.state.result_store import ResultStore, open_result_store
from pcnet_jax.errors import PcnetError
from pcnet_jax.runtime import hosts

_JOB_ID_KEY = "job"


class ShardReport(NamedTuple):
    """The number of results that one or several hosts wrote, and an error message for each input that failed."""

    segmented_count: int
    failures: list[str]


SegmentShardFn = Callable[[ResultStore, Sequence[ResultRecord], OutputOptions], ShardReport]


class _Assignment(TypedDict):
    """The JSON message that host 0 sends to the workers. `shards` has a list of records for each host."""

    job_id: str
    shards: list[list[dict[str, Any]]]
    formats: list[str]
    colours_by_name: dict[str, str]


def run_coordinator(
    store: ResultStore,
    records: Sequence[ResultRecord],
    options: OutputOptions,
    segment_shard: SegmentShardFn,
    previous_failures: Sequence[str],
) -> ShardReport:
    """On host 0, distributes `records` round-robin, segments its shard, and returns the report of all hosts.

    The report starts with `previous_failures`, so that every host exits with the same status.
    """
    host_count = jax.process_count()

    def segment_first_shard() -> ShardReport:
        report = segment_shard(store, records[::host_count], options)
        return report._replace(failures=[*previous_failures, *report.failures])

    if host_count == 1:
        return segment_first_shard()

    def build_assignment() -> _Assignment:
        # A worker that reads this id from its journal shares the directory, and does not merely have a copy of it.
        store.directory.update_metadata({_JOB_ID_KEY: uuid.uuid4().hex})
        return _Assignment(
            job_id=store.directory.metadata.pop(_JOB_ID_KEY),  # so that the next compaction omits it
            shards=[[record.to_json() for record in records[index::host_count]] for index in range(host_count)],
            formats=sorted(options.formats),
            colours_by_name=dict(options.colours_by_name),
        )

    hosts.run_on_leader(build_assignment)
    with hosts.propagate_errors():
        pass  # the workers open the directory
    with hosts.propagate_errors():
        report = segment_first_shard()
    store.directory.merge_host_journals()
    return _gather_reports(report)


def run_worker(output_directory: Path, segment_shard: SegmentShardFn) -> ShardReport:
    """On any other host, segments the shard that `run_coordinator` assigns, and returns the report of all hosts."""
    assignment = cast(_Assignment, hosts.run_on_leader(dict))  # the callable runs only on host 0
    options = OutputOptions(frozenset(assignment["formats"]), assignment["colours_by_name"])
    host_index = jax.process_index()
    with contextlib.ExitStack() as stack:
        with hosts.propagate_errors():
            store = None
            if output_directory.is_dir():
                store = stack.enter_context(open_result_store(output_directory, host_index))
            if not store or store.directory.metadata.get(_JOB_ID_KEY) != assignment["job_id"]:
                raise PcnetError(
                    f"Host {host_index} does not share {output_directory} with host 0; --out must be on a shared file "
                    "system."
                )
        with hosts.propagate_errors():
            records = [ResultRecord.from_json(entry) for entry in assignment["shards"][host_index]]
            report = segment_shard(store, records, options)
    return _gather_reports(report)


def _gather_reports(report: ShardReport) -> ShardReport:
    reports = [ShardReport(*fields) for fields in hosts.all_gather(report)]
    return ShardReport(
        segmented_count=sum(report.segmented_count for report in reports),
        failures=[message for report in reports for message in report.failures],
    )
