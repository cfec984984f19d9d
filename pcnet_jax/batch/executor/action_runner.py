"""Applies a plan's actions to a results directory."""

from collections.abc import Iterable
from typing import assert_never

from pcnet_jax.batch.planner import actions
from pcnet_jax.batch.reports import tables
from pcnet_jax.batch.state.records import CLASS_LIST, ResultRecord
from pcnet_jax.batch.state.result_store import ResultStore
from pcnet_jax.data.result_paths import ResultFileKind
from pcnet_jax.storage import files


def execute_actions(store: ResultStore, planned_actions: Iterable[actions.Action]) -> None:
    """Applies the actions in order. After a kill at any point, the next plan starts from a consistent directory."""
    for action in planned_actions:
        match action:
            case actions.SaveMetadata(metadata):
                store.directory.update_metadata(metadata)
            case actions.WriteFiles(contents):
                store.directory.write_files(contents)
            case actions.DeleteFiles(file_names):
                store.directory.remove_files(file_names)
            case actions.SaveRecord(record):
                store.save_record(record)
            case actions.DropRecord(name):
                store.directory.drop_record(name)
            case actions.ClearResult(record, preserved_kind):
                _clear_result(store, record, preserved_kind)
            case actions.ArchiveResult(record):
                _archive_result(store, record)
            case actions.RenameResult(record, new_name):
                store.rename_result(record, new_name)
            case actions.RelinkLabelFile(record):
                store.relink_labelme_file(record)
            case _:
                assert_never(action)


def _clear_result(store: ResultStore, record: ResultRecord, preserved_kind: ResultFileKind | None) -> None:
    store.save_record(record)
    file_names = record.file_names
    if preserved_kind:
        file_names.remove(record.get_file_name(preserved_kind))
    store.move_to_backup(filter(store.directory.is_user_modified, file_names))
    store.directory.remove_files([*file_names, record.overlay_name])


def _archive_result(store: ResultStore, record: ResultRecord) -> None:
    class_list_path = store.backup_directory / CLASS_LIST
    if store.classes and not class_list_path.exists():
        files.write_bytes(class_list_path, tables.encode_class_list(store.classes))
    store.move_to_backup([*record.file_names, record.overlay_name])
    store.directory.drop_record(record.name)
