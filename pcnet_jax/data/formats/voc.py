"""Reads the segmentation masks of PASCAL VOC, with SBD's additional masks if they are present."""

from pathlib import Path

from pcnet_jax.data import discovery
from pcnet_jax.data.dataset import Dataset, ReadOptions
from pcnet_jax.data.formats import mask_directories
from pcnet_jax.data.io import images
from pcnet_jax.errors import PcnetError, format_truncated_list

VOC_IMAGE_DIRECTORY_NAMES = ("jpegimages", *mask_directories.IMAGE_DIRECTORY_NAMES)
# Later directories take precedence, so VOC's masks replace SBD's coarser ones.
_SUFFIXES_BY_MASK_DIRECTORY = {
    "cls": frozenset({".mat"}),
    "segmentationclassaug": images.SUFFIXES,
    "segmentationclass": images.SUFFIXES,
}


def read_split_ids(path: Path, split: str, task: str = "Segmentation") -> list[str]:
    """Returns the image ids in `ImageSets/TASK/SPLIT.txt` under `path`, or in `SPLIT.txt`, where SBD has them."""
    split_file = path / "ImageSets" / task / f"{split}.txt"
    if not split_file.exists() and (path / split_file.name).exists():
        split_file = path / split_file.name
    if not split_file.is_file():
        available_splits = format_truncated_list(file.stem for file in split_file.parent.glob("*.txt"))
        raise PcnetError(f"split={split} needs {split_file}, which does not exist; the splits are {available_splits}.")
    return discovery.read_nonblank_lines(split_file)


def read_dataset(path: Path, options: ReadOptions) -> Dataset | None:
    """Reads a directory with `SegmentationClass/`, `SegmentationClassAug/` or SBD's `cls/`."""
    image_directory = discovery.find_subdirectory(path, VOC_IMAGE_DIRECTORY_NAMES)
    label_directories = []
    for name, suffixes in _SUFFIXES_BY_MASK_DIRECTORY.items():
        if directory := discovery.find_subdirectory(path, [name], suffixes):
            label_directories.append(directory)
    if not label_directories:
        return None
    if not image_directory:
        raise PcnetError(f"{path} has masks but no images; put them in JPEGImages/, or export with the images.")

    pairs: dict[str, tuple[Path, Path]] = {}
    for directory in label_directories:
        pairs |= mask_directories.pair_directories(image_directory, directory).pairs
    if options.split:
        image_ids = read_split_ids(path, options.split)
        problems = [f"{name} is in the split but lacks an image or a mask" for name in image_ids if name not in pairs]
        pairs = {name: pairs[name] for name in image_ids if name in pairs}
    else:
        paired_files = {file for pair in pairs.values() for file in pair}
        image_files, mask_files = discovery.list_files(image_directory), discovery.list_files(label_directories[-1])
        problems = [f"{file} has no labels" for file in image_files if file not in paired_files]
        problems += [f"{file} has no image" for file in mask_files if file not in paired_files]
    pairing = discovery.Pairing(dict(sorted(pairs.items())), problems)
    return mask_directories.read_pairing(path, "PASCAL VOC", pairing, options, default_class_list="voc")
