"""The division into base classes, novel classes and held-out images."""

import shutil

import numpy as np
import pytest
from PIL import Image

from pcnet_jax import PcnetError
from pcnet_jax.data.duplicates import group_duplicates
from pcnet_jax.structures.label_maps import IGNORE_INDEX
from pcnet_jax.training.dataset_splits import load_dataset_splits
from pcnet_jax.training.episode_sampling import EpisodeSampler
from tests.helpers.common import load_tiny_recipe, make_shapes_scene, write_shapes_dataset
from tests.helpers.training import FINE_TUNING_OVERRIDES, write_sample


@pytest.mark.parametrize("left_out_pixels", ["background", "void"])
def test_novel_classes_are_never_targets(shapes_dataset, tmp_path, left_out_pixels):
    second_dataset = write_shapes_dataset(tmp_path / "other")
    (second_dataset / "classes.txt").write_text("background\nRED\nsofa\nplum\nCyan")
    overrides = "data.leave_out=red,couch", f"data.left_out_pixels={left_out_pixels}", "data.views=3"
    config = load_tiny_recipe(f"{shapes_dataset},{second_dataset}", *overrides)
    splits = load_dataset_splits(config)
    assert [sorted(split.training_indices_by_class) for split in splits] == [[2, 3], [3]]
    assert [list(split.validation_queries_by_class) for split in splits] == [[4], [4]]

    _, labels = splits[0].read_sample(0)
    _, original_labels = make_shapes_scene(0)
    assert set(labels[original_labels == 1]) == {IGNORE_INDEX if left_out_pixels == "void" else 1}

    episodes = [EpisodeSampler(splits, config).sample_episode(step, 0) for step in range(40)]
    assert {episode.label for episode in episodes} == {2, 3}
    for episode in episodes:
        assert all((view.labels == episode.label).any() for view in (episode.query, *episode.supports))


def test_leave_out_rejects_a_dataset_without_class_names(shapes_dataset, tmp_path):
    unnamed_dataset = write_shapes_dataset(tmp_path / "plain")
    (unnamed_dataset / "classes.txt").unlink()
    arguments = f"{shapes_dataset},{unnamed_dataset}", "data.leave_out=red", "validation.classes="
    with pytest.raises(PcnetError, match="classes of plain have no names"):
        load_dataset_splits(load_tiny_recipe(*arguments))
    class_list_override = f"data.class_lists={unnamed_dataset}={shapes_dataset / 'classes.txt'}"
    splits = load_dataset_splits(load_tiny_recipe(*arguments, class_list_override))
    assert sorted(splits[1].training_indices_by_class) == [2, 3, 4]


def test_dataset_with_few_classes_holds_out_images(shapes_dataset):
    (split,) = load_dataset_splits(load_tiny_recipe(shapes_dataset, "validation.classes="))
    query_indices = set().union(*split.validation_queries_by_class.values())
    assert query_indices
    assert sorted(split.training_indices_by_class) == [1, 2, 3, 4]
    non_query_indices = set(split.training_indices).union(
        *split.training_indices_by_class.values(), *split.validation_supports_by_class.values()
    )
    assert not query_indices & non_query_indices


def test_variants_of_an_image_stay_in_one_split(tmp_path):
    write_shapes_dataset(tmp_path, 12)
    scene_by_name = {f"{scene:02}": scene for scene in range(12)}
    for scene in range(12):
        image, labels = make_shapes_scene(scene)
        variants = {
            f"unrelated {scene}": (np.rot90(image[::-1], scene) // 2 + 40, np.rot90(labels[::-1], scene)),
            f"{scene:02}_aug3": (image[15:, 9:], labels[15:, 9:]),
            f"{scene:02}.rf.{scene:032x}": [np.array(Image.fromarray(array).rotate(25)) for array in (image, labels)],
        }
        for name, (variant_image, variant_labels) in variants.items():
            write_sample(tmp_path, name, variant_image, variant_labels)
            scene_by_name[name] = scene

    config = load_tiny_recipe(tmp_path, *FINE_TUNING_OVERRIDES, "validation.group_variants=true")
    (split,) = load_dataset_splits(config)
    scenes = [scene_by_name[sample.name] for sample in split.dataset.samples]
    groups = group_duplicates(split.dataset.samples, compare_pixels=True)
    assert len(set(zip(groups, scenes, strict=True))) == 12
    validation_scenes = {scenes[index] for index in split.validation_indices}
    training_scenes = {scenes[index] for index in split.training_indices}
    assert validation_scenes and training_scenes and not validation_scenes & training_scenes


def test_edited_dataset_gets_new_records(shapes_dataset, tmp_path):
    data_directory = shutil.copytree(shapes_dataset, tmp_path / "data")

    def read_sample():
        (split,) = load_dataset_splits(load_tiny_recipe(data_directory))
        return split.read_sample(3)

    image, labels = make_shapes_scene(3)
    assert np.array_equal(read_sample()[0], image)
    image, labels = image[:, ::-1], labels[:, ::-1]  # Mirroring preserves the class areas.
    write_sample(data_directory, "03", image, labels)
    np.testing.assert_equal(read_sample(), (image, np.where(labels == 255, np.uint16(IGNORE_INDEX), labels)))
