"""Assigns labels to class names, for formats whose shapes have a class name and no class index."""

from collections.abc import Iterable, Mapping

from pcnet_jax.data import class_names, label_mapping
from pcnet_jax.errors import PcnetError, format_truncated_list
from pcnet_jax.structures.label_maps import IGNORE_INDEX


def _get_reserved_label(name: str) -> int | None:
    """Returns 0 for the background's name, the ignore index for `__ignore__`, and None for any other name."""
    if class_names.canonicalize_name(name) == "background":
        return 0
    return IGNORE_INDEX if name == class_names.IGNORE else None


def filter_foreground_names(names: Iterable[str]) -> frozenset[str]:
    """Returns `names` without those of the background and of ignored regions."""
    return frozenset(name for name in names if _get_reserved_label(name) is None)


def get_label(name: str, label_by_name: Mapping[str, int]) -> int:
    """Returns the label of a shape's class name, which may be that of the background or of ignored regions."""
    reserved_label = _get_reserved_label(name)
    return label_by_name[name] if reserved_label is None else reserved_label


def assign_labels(names: Iterable[str], class_list: str | Mapping[int, str]) -> Mapping[int, str]:
    """Returns the class name of each label.

    Args:
        names: the foreground class names that the shapes use.
        class_list: as `ReadOptions.classes`. If it is empty, the sorted names get labels from 1. A file needs no
            background entry, since shapes refer to classes by name.

    Raises:
        PcnetError: if `class_list` lacks one of `names`, in any case.
    """
    classes = label_mapping.resolve_class_list(class_list, IGNORE_INDEX) or dict(enumerate(sorted(names), start=1))
    classes = {label: class_names.parse_name(name) for label, name in classes.items()}
    unlisted_names = sorted(set(names) - set(classes.values()))
    folded_names = set(map(class_names.fold_name_case, classes.values()))
    if unknown_names := [name for name in unlisted_names if class_names.fold_name_case(name) not in folded_names]:
        raise PcnetError(
            f"The class list lacks {format_truncated_list(unknown_names)}; add them, or correct the names in the "
            "label files."
        )
    # The unlisted names differ from listed ones only in case, so `merge_duplicate_classes` later removes their labels.
    return classes | dict(enumerate(unlisted_names, start=max(classes, default=0) + 1))
