"""An output directory with a write-ahead journal, so that a rerun resumes and no user's file is overwritten.

The journal has one JSON object per line. Each change is appended before it is made, so the process may be killed at
any time.

| Key | Meaning |
|---|---|
| `files` | These files are about to get these content hashes, and may still have their previous ones. |
| `written` | These files have their latest content hashes. |
| `moves` | These files are about to be moved. The next line is appended once they have been. |
| `name` | The line is the latest record of the result with this name. |
| `drop` | The record with this name is deleted. |
| `facts` | Metadata of the whole directory. |

Appending to one file is not safe across machines. Each host other than host 0 therefore appends to a separate
journal, named after its index, which continues the main journal.
"""

import collections
import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pcnet_jax.errors import PcnetError
from pcnet_jax.storage import files, fingerprints
from pcnet_jax.storage.versions import check_format_version

JOURNAL_NAME = ".pcnet-journal"
FORMAT_VERSION = 3  # `pcnet_jax.migrations.journals` describes the previous versions


class OutputDirectory:
    """Writes, moves and removes files, and tracks their content hashes in the journal.

    A file name is a path relative to the directory, with forward slashes.

    Attributes:
        path: the directory, which is created by the first write.
        records: the latest JSON record of each result, by name, in the order in which they were appended.
        metadata: the merged metadata entries.
    """

    def __init__(self, path: Path, host_index: int = 0) -> None:
        self.path = path
        self.records: dict[str, dict[str, Any]] = {}
        self.metadata: dict[str, Any] = {}
        # A file has several possible hashes while a write is in progress, or after one was interrupted.
        self._content_hashes: dict[str, list[str]] = collections.defaultdict(list)
        self._pending_moves: Mapping[str, str] = {}
        self._journal_path = path / (f"{JOURNAL_NAME}-{host_index}" if host_index else JOURNAL_NAME)
        if (path / JOURNAL_NAME).exists():
            self._replay_journal(path / JOURNAL_NAME)
        check_format_version(path, self.metadata.get("format_version", 1), FORMAT_VERSION)

    def _replay_journal(self, journal_path: Path) -> None:
        with journal_path.open("rb") as lines:
            for line in lines:
                try:
                    entry = json.loads(line)
                except ValueError:  # the line is empty, or a kill truncated it
                    continue
                self._apply_entry(entry)

    def _apply_entry(self, entry: dict[str, Any]) -> None:
        for name, content_hash in entry.get("files", {}).items():
            self._content_hashes[name].append(content_hash)
        for name in entry.get("written", ()):
            del self._content_hashes[name][:-1]
        self._pending_moves = entry.get("moves", {})
        for source, target in self._pending_moves.items():
            self._content_hashes[target] = self._content_hashes.pop(source, [])
        if "drop" in entry:
            self.records.pop(entry["drop"], None)
        if "name" in entry:
            self.records.pop(entry["name"], None)  # moves the record to the end
            self.records[entry["name"]] = {key: value for key, value in entry.items() if key not in ("drop", "moves")}
        if "facts" in entry:
            self.metadata |= entry["facts"]

    def append_entry(self, entry: dict[str, Any]) -> None:
        """Appends a line with any of the keys in the module's docstring, and applies it to this object."""
        with files.wrap_write_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            with self._journal_path.open("a", encoding="utf-8") as journal:
                journal.write("\n" + json.dumps(entry))
        self._apply_entry(entry)

    def update_metadata(self, metadata: Mapping[str, object]) -> None:
        self.append_entry({"facts": metadata})

    def drop_record(self, name: str) -> None:
        self.append_entry({"drop": name})

    def compact(self) -> None:
        """Rewrites the main journal without the entries that later ones supersede."""
        entries: list[dict[str, Any]] = [{"facts": self.metadata}]
        for name, content_hashes in self._content_hashes.items():
            entries += [{"files": {name: content_hash}} for content_hash in content_hashes]
        entries += self.records.values()
        files.write_bytes(self.path / JOURNAL_NAME, "\n".join(map(json.dumps, entries)).encode())

    def merge_host_journals(self) -> None:
        """Merges the other hosts' journals into the main journal, and deletes them. No other host may be writing."""
        journal_paths = list(self.path.glob(f"{JOURNAL_NAME}-*"))
        if not journal_paths:
            return
        for journal_path in journal_paths:
            self._replay_journal(journal_path)
        self.compact()
        for journal_path in journal_paths:
            journal_path.unlink()

    def has_file(self, name: str) -> bool:
        """Returns whether the file exists."""
        # A rerun calls this several times for each result, and constructing a Path is slow.
        return os.path.exists(f"{self.path}/{name}")

    def is_tracked(self, name: str) -> bool:
        """Returns whether the journal has a content hash for the file, which need not exist."""
        return bool(self._content_hashes.get(name))

    def is_unmodified(self, name: str) -> bool:
        """Returns whether the file exists and matches the journal. Whitespace in a JSON file is ignored."""
        path, expected_hashes = self.path / name, self._content_hashes.get(name)
        if not expected_hashes or not path.is_file():
            return False
        if fingerprints.hash_file(path) in expected_hashes:
            return True
        if path.suffix == ".json":
            with contextlib.suppress(PcnetError):
                return fingerprints.hash_bytes(files.encode_json(files.read_json(path))) in expected_hashes
        return False

    def is_user_modified(self, name: str) -> bool:
        """Returns whether the file exists and was created or edited by another program."""
        return self.has_file(name) and not self.is_unmodified(name)

    def check_writable(self, contents: Mapping[str, bytes | None]) -> None:
        """Raises `PcnetError` if writing `contents` would change a user-modified file.

        Args:
            contents: the new content by file name, or None where it is not yet known.
        """
        for name, content in contents.items():
            if self.is_user_modified(name) and (self.path / name).read_bytes() != content:
                raise PcnetError(
                    f"Refusing to overwrite {self.path / name}: it was edited, or pcnet did not write it; move it, or "
                    "choose another --out."
                )

    def write_files(self, contents: Mapping[str, bytes]) -> None:
        """Writes `contents`, which is keyed by file name. Writes nothing if `check_writable` raises."""
        self.check_writable(contents)
        self.append_entry({"files": {name: fingerprints.hash_bytes(content) for name, content in contents.items()}})
        for name, content in contents.items():
            files.write_bytes(self.path / name, content)
        self.append_entry({"written": list(contents)})

    @contextlib.contextmanager
    def open_for_writing(self, name: str) -> Iterator[Path]:
        """Yields a temporary path that becomes the file `name`, for content that is too large for memory."""
        self.check_writable({name: None})
        with files.open_atomic_path(self.path / name) as temporary_path:
            yield temporary_path
            self.append_entry({"files": {name: fingerprints.hash_file(temporary_path)}})
        self.append_entry({"written": [name]})

    def remove_files(self, names: Iterable[str]) -> None:
        """Removes the unmodified files among `names`."""
        for name in filter(self.is_unmodified, names):
            (self.path / name).unlink()

    def move_files(self, moves: Mapping[str, str], entry: Mapping[str, Any]) -> None:
        """Moves each file in `moves` to an unused name, in one transaction with the journal entry `entry`."""
        self.append_entry({"moves": moves, **entry})
        self.finish_moves()

    def finish_moves(self) -> None:
        """Completes the moves in the last journal entry, which a kill may have interrupted."""
        for source, target in self._pending_moves.items():
            if (self.path / source).exists() and not (self.path / target).exists():
                files.move(self.path / source, self.path / target)
        if self._pending_moves:
            self.append_entry({})
