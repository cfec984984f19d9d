"""Builds a dataset in which every image has a byte-identical copy."""

import shutil


def write_dataset_with_copies(source_directory, directory):
    """Copies a dataset to `directory`, and duplicates each image and mask under its stem followed by " copy"."""
    shutil.copytree(source_directory, directory)
    for path in list(directory.rglob("*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    return directory
