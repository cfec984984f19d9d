"""Data augmentation on the host and on the device."""

import functools

import jax
import numpy as np
import pytest
from scipy import ndimage

from pcnet_jax.data.transforms import resize_image
from pcnet_jax.models.mask_pyramid import FULL_COVERAGE, IGNORED, pack_mask
from pcnet_jax.models.pcnet.model import PCNet
from pcnet_jax.models.pspnet import PSPNet
from pcnet_jax.structures.label_maps import IGNORE_INDEX
from pcnet_jax.training import augmentation, few_shot, supervised
from pcnet_jax.training.dataset_splits import load_dataset_splits
from pcnet_jax.training.device_augmentation import augment_view
from pcnet_jax.training.episode_sampling import EpisodeSampler
from pcnet_jax.training.loaders import EpisodeLoader
from tests.helpers.common import load_tiny_recipe, make_disc_mask, make_noise_image

prepare_episodes = jax.jit(jax.vmap(functools.partial(few_shot.prepare_episode, PCNet())))


@pytest.mark.parametrize("augmentation_name", ["crops", "paper"])
@pytest.mark.parametrize("seed", range(4))
def test_device_transform_matches_pillow(augmentation_name, seed):
    rng, shape, image_size = np.random.default_rng(seed), (150, 240), 96
    pixels = resize_image(make_noise_image(seed, (5, 5)), 240)[:150]
    labels = make_disc_mask(shape, (50, 80), 30).astype(np.uint16)
    if augmentation_name == "paper":
        parameters = augmentation.sample_paper_augmentation(shape, rng)
        expected = augmentation.render_paper_view(pixels, labels, image_size, parameters)
    else:
        parameters = augmentation.sample_crop_augmentation((-1) ** seed, rng)
        expected = augmentation.render_crop_view(pixels, labels, image_size, parameters)
    mask = pack_mask(labels, [1], image_size)
    image, coverage = jax.jit(augment_view)(
        resize_image(pixels, image_size), mask.coverage, mask.size_hw, np.float32(parameters)
    )
    assert np.abs(np.int32(image) - expected.pixels).mean() < 2.5
    expected_coverage = np.where(expected.labels == IGNORE_INDEX, IGNORED, FULL_COVERAGE * expected.labels)
    assert np.mean(coverage[0, :150, :240] != expected_coverage) < 1e-3


def test_default_parameters_are_the_identity():
    image = make_noise_image(0, (64, 64))
    mask = pack_mask(np.uint16(make_noise_image(1, (37, 51))[..., 0] > 128), [1], 64)
    parameters = np.float32(augmentation.Augmentation())
    augmented_image, coverage = jax.jit(augment_view)(image, mask.coverage, mask.size_hw, parameters)
    np.testing.assert_array_equal(augmented_image, image)
    np.testing.assert_array_equal(coverage[0, :37, :51], mask.coverage[0, :37, :51])


def test_fixed_paper_views_keep_labels_aligned(shapes_dataset):
    overrides = "data.views=6", "data.augmentation=paper", "data.leave_out=green,blue", "data.fresh_augmentation=false"
    config = load_tiny_recipe(shapes_dataset, *overrides)
    sampler = EpisodeSampler(load_dataset_splits(config), config)
    for step in range(12):
        query = sampler.sample_episode(step, 0).query
        centre_y, centre_x = np.argwhere(query.labels == 1).mean(axis=0) * 64 / query.labels.shape
        red, green, _ = query.pixels[int(centre_y), int(centre_x)].tolist()
        assert red > 2 * green


@pytest.mark.parametrize("augmentation_name", ["crops", pytest.param("paper", marks=pytest.mark.slow)])
def test_fresh_views_do_not_repeat_and_keep_targets_aligned(shapes_dataset, augmentation_name):
    overrides = "data.views=2", f"data.augmentation={augmentation_name}", "data.leave_out=green,blue"
    config = load_tiny_recipe(shapes_dataset, *overrides)
    (split,) = load_dataset_splits(config)
    distinct_query_counts = {}
    for is_fresh in (False, True):
        config.data.fresh_augmentation = is_fresh
        episodes = prepare_episodes(EpisodeLoader(config, [split]).load_batch(0, range(60)))
        queries, targets = np.asarray(episodes["images"])[:, 0], np.asarray(episodes["target"])[:, 0]
        distinct_query_counts[is_fresh] = len({query.tobytes() for query in queries})
        for query, target in zip(queries, targets, strict=True):
            red, green, blue = query[ndimage.binary_erosion(target > 0.5)].mean(axis=0)
            assert red > 2 * green or red == green == blue  # The object is red, unless the view is grayscale.
    image_count = len(split.training_indices_by_class[1])
    assert distinct_query_counts[False] <= 2 * image_count < distinct_query_counts[True]


def test_supervised_target_is_mirrored_with_its_image():
    image = make_noise_image(0, (8, 8))
    labels = np.random.default_rng(0).choice(np.uint8([0, 1, 2, 255]), (8, 8))
    parameters = np.float32([augmentation.Augmentation(flip_sign=-1)])
    example = {"images": image[None], "labels": labels[None], "augmentation": parameters}
    prepared = supervised.prepare_image(PSPNet(labels=(4, 9)), example)
    mirrored_labels = labels[:, ::-1]
    np.testing.assert_array_equal(prepared["images"][0], image[:, ::-1])
    np.testing.assert_array_equal(prepared["target"], [mirrored_labels == 1, mirrored_labels == 2])
    np.testing.assert_array_equal(prepared["target_valid"], mirrored_labels != 255)
