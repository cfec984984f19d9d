"""Grouping an image with its augmented copies, by name and by pixels."""

import types

import numpy as np
import pytest

from pcnet_jax.data.duplicates import group_duplicates
from pcnet_jax.data.loading import load_dataset
from tests.helpers.common import make_noise_image
from tests.helpers.training import write_sample


def group_names(names):
    return group_duplicates([types.SimpleNamespace(name=name, content_hash=f"hash {name}") for name in names])


@pytest.mark.parametrize("pattern", ["line3_august_{:03}", "scan_crop_{:03}", "rotor_{}", "cam_bright_{}", "p{}_auger"])
def test_augmentation_keyword_in_a_series_name_groups_nothing(pattern):
    assert len(set(group_names([pattern.format(number) for number in range(90)]))) == 90


@pytest.mark.parametrize("suffix", ["_flip", "_aug3", "_aug_0_12", "-rot90_hflip", " copy", f"_jpg.rf.{'a' * 32}"])
def test_augmented_copy_is_grouped_with_its_original(suffix):
    original_names = [f"p{number}" for number in range(90)]
    augmented_names = [name + suffix for name in original_names]
    assert group_names(original_names + augmented_names) == original_names * 2


def test_images_from_a_fixed_camera_are_not_duplicates(tmp_path):
    for index in range(6):
        image, labels = make_noise_image(0), np.zeros((48, 64), np.uint8)
        defect = np.s_[20:23, 10 * index : 10 * index + 3]
        image[defect], labels[defect] = 0, 1
        write_sample(tmp_path, index, image, labels)
    assert len(set(group_duplicates(load_dataset(tmp_path).samples, compare_pixels=True))) == 6
