"""The journal record of one result, and its mapping to JSON."""

import collections
import dataclasses
import enum
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, Self

from pcnet_jax.data.result_paths import RESULT_PATH_PATTERNS, ResultFileKind, get_result_path

CLASS_LIST = "classes.txt"
LABELME_CLASS_LIST = f"labelme/{CLASS_LIST}"
# The content hash of a file that has not been read, or cannot be.
UNKNOWN_HASH = ""


class LabelMeState(enum.StrEnum):
    """The state of a result's LabelMe file. The values are stored in journals."""

    PENDING = "due"
    WRITTEN = "written"
    REMOVED = "removed"  # by the user, so it is not written again


class ClassStatistics(NamedTuple):
    """One class in one result. `area` is in pixels. Journals store the fields in this order."""

    label: int
    area: int
    peak_probability: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResultRecord:
    """The state of the result of one image or video frame. Its source is the image or video file.

    Attributes:
        name: the unique name from which the result's file names derive, such as `day1/a` or `clip/000012`.
        source_link: the source's path relative to the results directory, so that both can be moved together.
        content_hash: the source's content hash, which identifies it after a rename.
        stat_fingerprint: the source's stat fingerprint. While it matches, the source is not hashed again.
        is_done: whether the files are complete. The fields below describe them only if they are.
        settings_fingerprint: for a prediction, it covers everything that determines the mask. For a correction, it
            covers the edited file and the directory's classes.
        build_id: the release and the precision. A result of another build is recomputed if its source is an input,
            but does not conflict with the other results.
        class_statistics: one entry for each class that was predicted or drawn.
        correction_kind: the kind of the file that the user edited, from which the other files are derived.
        correction_hash: that file's content hash.
        labelme_state: None if no LabelMe file was ever requested.
        frame_index: the index of a video frame, or None for an image.
        time_seconds: the timestamp of a video frame.
    """

    name: str
    source_link: str
    content_hash: str = UNKNOWN_HASH
    stat_fingerprint: str = ""
    is_done: bool = False
    settings_fingerprint: str = ""
    build_id: str = ""
    class_statistics: tuple[ClassStatistics, ...] = ()
    correction_kind: ResultFileKind | None = None
    correction_hash: str = ""
    labelme_state: LabelMeState | None = None
    frame_index: int | None = None
    time_seconds: float | None = None

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        return cls(
            name=entry["name"],
            source_link=entry["photo"],
            content_hash=entry["content"],
            stat_fingerprint=entry["state"],
            is_done=entry["done"],
            settings_fingerprint=entry["settings"],
            build_id=entry["build"],
            class_statistics=tuple(map(ClassStatistics._make, entry["found"])),
            correction_kind=entry["correction"],
            correction_hash=entry["edit"],
            labelme_state=entry["labelme"] and LabelMeState(entry["labelme"]),
            frame_index=entry["frame"],
            time_seconds=entry["time"],
        )

    def to_json(self) -> dict[str, Any]:
        """Returns the journal entry. Its keys are a stored format, and must not change."""
        return {
            "name": self.name,
            "photo": self.source_link,
            "content": self.content_hash,
            "state": self.stat_fingerprint,
            "done": self.is_done,
            "settings": self.settings_fingerprint,
            "build": self.build_id,
            "found": list(map(list, self.class_statistics)),
            "correction": self.correction_kind,
            "edit": self.correction_hash,
            "labelme": self.labelme_state and self.labelme_state.value,
            "frame": self.frame_index,
            "time": self.time_seconds,
        }

    def replace(self, **changes: Any) -> Self:
        """Returns the record with `changes`. It skips the copy if nothing changes, as is usual in a rerun."""
        is_unchanged = all(getattr(self, field) == value for field, value in changes.items())
        return self if is_unchanged else dataclasses.replace(self, **changes)

    @property
    def is_frame(self) -> bool:
        return self.frame_index is not None

    @property
    def source_name(self) -> str:
        """The name of an image's result, or the name that the results of a video's frames share."""
        return (self.is_frame and self.name.rpartition("/")[0]) or self.name

    @property
    def needs_labelme_file(self) -> bool:
        return self.labelme_state in (LabelMeState.PENDING, LabelMeState.WRITTEN)

    @property
    def overlay_name(self) -> str:
        """The file name of an image's overlay, or of the overlay video that contains a frame."""
        return f"overlays/{self.source_name}.mp4" if self.is_frame else self.get_file_name("overlay")

    @property
    def file_names(self) -> list[str]:
        """The file name of every kind, whether or not the file exists."""
        return [self.get_file_name(kind) for kind in RESULT_PATH_PATTERNS]

    def get_file_name(self, kind: ResultFileKind) -> str:
        """Returns the path of one of the result's files, relative to the results directory."""
        return get_result_path(kind, self.name)

    def list_image_derived_kinds(self, formats: Collection[str]) -> list[ResultFileKind]:
        """Returns the kinds of file that are written, for the export `formats`, only if the source can be read."""
        kinds: list[ResultFileKind] = ["thumbnail"]
        if not self.is_frame:
            kinds.append("overlay")
        elif "coco" in formats or self.needs_labelme_file:  # these formats link to an image file
            kinds.append("frame")
        if "yolo" in formats:
            kinds += ["yolo_image", "yolo_labels"]
        return kinds


def group_by_video(records: Iterable[ResultRecord]) -> list[dict[int, ResultRecord]]:
    """Returns, for each video, its records by frame index. Records of images are omitted."""
    videos: dict[str, dict[int, ResultRecord]] = collections.defaultdict(dict)
    for record in records:
        if record.frame_index is not None:
            videos[record.source_name][record.frame_index] = record
    return list(videos.values())
