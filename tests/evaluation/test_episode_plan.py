import dataclasses

import numpy as np
import pytest

from pcnet_jax.data.loading import load_dataset
from pcnet_jax.evaluation.episode_plan import EvaluationSelection, plan_episodes
from pcnet_jax.evaluation.protocols import PROTOCOLS, EvaluationProtocol
from tests.helpers.common import CLASS_COLORS, make_shapes_scene
from tests.helpers.duplicated_dataset import write_dataset_with_copies


def sample_episodes(dataset, protocol, **selection):
    return plan_episodes(dataset, protocol, EvaluationSelection(**selection)).episodes[None]


def count_class_pixels(scene_index, label):
    _, labels = make_shapes_scene(scene_index)
    return np.sum(labels == label)


@pytest.mark.parametrize("protocol_name", ["default", "pcnet", "hsnet"])
def test_support_set_excludes_query_and_its_copies(shapes_dataset, tmp_path, protocol_name):
    dataset = load_dataset(write_dataset_with_copies(shapes_dataset, tmp_path / "data"))
    episodes = sample_episodes(dataset, PROTOCOLS[protocol_name], shots=[5])
    # An image and its copy have the same first two characters.
    scene_ids = [
        [dataset.samples[index].name[:2] for index in (episode.query, *episode.supports)] for episode in episodes
    ]
    assert len(episodes) == (500 if protocol_name == "pcnet" else 1000)
    assert all(query_id not in support_ids for query_id, *support_ids in scene_ids)
    has_repeated_support_image = any(len(set(ids)) < 6 for ids in scene_ids)
    assert has_repeated_support_image == (protocol_name == "hsnet")


def test_class_list_uses_every_image_of_its_classes_once(shapes_dataset, tmp_path):
    list_path = tmp_path / "test.txt"
    list_path.write_text("\n".join(CLASS_COLORS))
    protocol = dataclasses.replace(PROTOCOLS["dcama"], episodes=3)
    episodes = sample_episodes(load_dataset(shapes_dataset), protocol, list_path=list_path)
    expected = [(label, index) for label in (1, 2, 3, 4) for index in range(16) if count_class_pixels(index, label)]
    assert [(episode.label, episode.query) for episode in episodes] == expected


def test_episodes_depend_on_seed_and_fewer_shots_are_a_prefix(shapes_dataset):
    def sample(**selection):
        return sample_episodes(load_dataset(shapes_dataset), EvaluationProtocol(episodes=40), **selection)

    assert sample(shots=[1]) == [episode._replace(supports=episode.supports[:1]) for episode in sample(shots=[5])]
    assert sample(seed=1) != sample(seed=0)


def test_split_list_selects_queries_and_reports_unmatched_lines(shapes_dataset, tmp_path):
    (tmp_path / "fold0.txt").write_bytes(b"2007_04__01\r\n2007_00__01\r\n2008_99__01\r\n")
    plan = plan_episodes(
        load_dataset(shapes_dataset), EvaluationProtocol(episodes=3), EvaluationSelection(list_path=tmp_path)
    )
    assert plan.episodes[None] == [(1, 4, (0,)), (1, 0, (4,)), (1, 4, (0,))]
    assert plan.left_out["listed_but_missing"] == ["2008_99__01"]


def test_min_pixels_applies_to_query_and_support_images(shapes_dataset):
    episodes = sample_episodes(load_dataset(shapes_dataset), EvaluationProtocol(episodes=20, seeds=2, min_pixels=450))
    assert len(episodes) == 40
    for episode in episodes:
        assert all(count_class_pixels(index, episode.label) >= 450 for index in (episode.query, *episode.supports))
