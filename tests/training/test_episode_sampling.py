import jax
import numpy as np

from pcnet_jax.training.dataset_splits import load_dataset_splits
from pcnet_jax.training.episode_sampling import EpisodeSampler
from pcnet_jax.training.loaders import EpisodeLoader
from tests.helpers.common import load_tiny_recipe


def test_episode_does_not_depend_on_how_the_batch_is_sharded(shapes_dataset):
    config = load_tiny_recipe(shapes_dataset, "data.views=3")
    loader, second_host_loader = (EpisodeLoader(config, load_dataset_splits(config)) for _ in range(2))
    global_batch = loader.load_batch(7, range(4))
    expected_shard = jax.tree.map(lambda leaf: leaf[2:], global_batch)
    np.testing.assert_equal(second_host_loader.load_batch(7, range(2, 4)), expected_shard)
    assert len({*global_batch["seed"], *loader.load_batch(8, range(4))["seed"]}) == 8


def test_negative_supports_occur_but_never_as_the_first_shot(shapes_dataset):
    config = load_tiny_recipe(shapes_dataset, "train.shots=3", "data.negative_share=0.5", "data.near_share=0.5")
    sampler = EpisodeSampler(load_dataset_splits(config), config)
    episodes = [sampler.sample_episode(step, 0) for step in range(60)]
    is_positive = np.array([[episode.label in view.labels for view in episode.supports] for episode in episodes])
    assert is_positive[:, 0].all()
    assert 0.3 < np.mean(~is_positive.all(axis=1)) < 0.7
