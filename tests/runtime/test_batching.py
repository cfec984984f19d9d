"""The accelerators' batched inference path, run on the available device."""

import functools
import threading

import jax
import numpy as np
import pytest

from pcnet_jax import Segmenter
from pcnet_jax.data.episodes import Episode
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.evaluation.episodic import count_episode_pixels
from pcnet_jax.runtime import batching, devices
from tests.helpers.common import make_disc_mask, make_noise_image, make_shapes_scene

RESIZE_TOLERANCE = 5e-3  # the device's resize and Pillow's round some pixels to neighboring levels


@pytest.fixture
def enable_batching(monkeypatch):
    """Returns a function that enables batching, and returns a list that records each batch's function and size."""

    def enable():
        calls, run_batch = [], batching.run_batch

        def record_call(function, module, params, items):
            calls.append((function.__name__, len(items)))
            return run_batch(function, module, params, items)

        monkeypatch.setattr(devices, "is_accelerator", lambda: True)
        monkeypatch.setattr(batching, "run_batch", record_call)
        return calls

    return enable


@functools.partial(jax.jit, static_argnums=0)
def scale_value(_module, params, value):
    return params * value


def map_in_workers(compute, items):
    return [get_result() for get_result in devices.map_on_devices(lambda item: item, compute, items)]


def test_workers_share_batches_and_outputs_match_inputs(enable_batching, monkeypatch):
    calls, params, barrier = enable_batching(), np.float32(3), threading.Barrier(16, timeout=60)
    monkeypatch.setattr(batching, "_FLUSH_TIMEOUT_SECONDS", 60)

    def compute(index):
        barrier.wait()
        items = [(np.float32(10 * index + offset),) for offset in range(1 + index % 3)]
        return [float(x) for x in batching.map_batched(scale_value, None, params, items, batching.BATCH_SIZE)]

    assert map_in_workers(compute, range(16)) == [[30 * i + 3 * j for j in range(1 + i % 3)] for i in range(16)]
    assert calls == [("scale_value", 8)] * 4  # 31 items


def test_batch_does_not_wait_for_blocked_worker(enable_batching):
    enable_batching()
    barrier, finished = threading.Barrier(2, timeout=60), threading.Event()

    def compute(index):
        barrier.wait()
        if index:
            return finished.wait(60)
        (output,) = batching.map_batched(scale_value, None, np.float32(3), [(np.float32(2),)], batching.BATCH_SIZE)
        finished.set()
        return float(output)

    assert map_in_workers(compute, range(2)) == [6, True]


def test_every_worker_of_a_failed_batch_raises_its_error(enable_batching):
    enable_batching()
    params = np.ones(2, np.float32)

    def compute(_):
        return batching.map_batched(scale_value, None, params, [(np.ones(3, np.float32),)], batching.BATCH_SIZE)

    for get_result in devices.map_on_devices(float, compute, range(9)):
        with pytest.raises((TypeError, ValueError), match="broadcast"):
            get_result()


def test_five_support_images_take_one_call_and_one_query_is_not_padded(tiny_export, enable_batching):
    images, masks = zip(
        *((image, labels == 1) for image, labels in map(make_shapes_scene, range(0, 20, 4))), strict=True
    )

    def compute_probability():
        segmenter = Segmenter.load(tiny_export, precision="float32")
        return segmenter.segment(make_shapes_scene(40)[0], segmenter.encode(images, masks)).probability

    expected, calls = compute_probability(), enable_batching()
    np.testing.assert_allclose(compute_probability(), expected, atol=RESIZE_TOLERANCE)
    assert calls == [("resize_and_extract", 5), ("encode_packed_shot", 5)]


@pytest.mark.parametrize("precision", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_result_is_independent_of_other_batch_rows(tiny_export, enable_batching, precision):
    queries = [make_shapes_scene(index)[0] for index in range(1, 12)]
    reference = Segmenter.load(tiny_export, precision="float32")
    expected = list(reference.segment_all(queries, reference.encode(*make_shapes_scene(0))))
    calls, segmenter = enable_batching(), Segmenter.load(tiny_export, precision=precision)
    support = segmenter.encode(*make_shapes_scene(0))
    for query, result, unbatched in zip(queries, segmenter.segment_all(queries, support), expected, strict=True):
        np.testing.assert_array_equal(result.probability, next(segmenter.segment_all([query], support)).probability)
        assert np.abs(result.probability - unbatched.probability).mean() < (1e-3 if precision == "float32" else 0.01)
    assert set(calls) == {("resize_and_extract", 8), ("predict_crop", 8)}


@pytest.mark.slow
def test_batched_episodes_give_the_unbatched_counts(tiny_export, shapes_dataset, enable_batching):
    dataset = load_dataset(shapes_dataset)
    episodes = [
        Episode(label, query, (indices[-1],))
        for label, indices in dataset.group_samples_by_class().items()
        for query in indices[:3]
    ]
    expected = count_episode_pixels(Segmenter.load(tiny_export, precision="float32"), dataset, episodes)
    calls = enable_batching()
    actual = count_episode_pixels(Segmenter.load(tiny_export, precision="float32"), dataset, episodes)
    np.testing.assert_allclose(actual, expected, atol=2)
    assert set(calls) == {("resize_and_extract", 8), ("encode_packed_shot", 8), ("predict_crop", 8)}


def test_batches_of_tiles_give_the_unbatched_result(tiny_export, enable_batching):
    image, mask = make_noise_image(0, (200, 260)), make_disc_mask((200, 260), (90, 100), 2)

    def compute_probability():
        segmenter = Segmenter.load(tiny_export, zoom=True, precision="float32")
        return segmenter.segment(make_noise_image(1, (200, 260)), segmenter.encode(image, mask)).probability

    expected, calls = compute_probability(), enable_batching()
    np.testing.assert_allclose(compute_probability(), expected, atol=RESIZE_TOLERANCE)
    assert calls.count(("resize_and_extract", 8)) == calls.count(("predict_crop", 8)) > 1


@pytest.mark.slow
def test_shipped_model_gives_the_unbatched_result(enable_batching):
    def compute_probabilities():
        segmenter = Segmenter.load(image_size=112, precision="float32", adapt=False)
        support = segmenter.encode(*zip(*((x, y == 1) for x, y in map(make_shapes_scene, (0, 4))), strict=True))
        return [result.probability for result in segmenter.segment_all([make_shapes_scene(8)[0]] * 2, support)]

    expected, calls = compute_probabilities(), enable_batching()
    np.testing.assert_allclose(compute_probabilities(), expected, atol=RESIZE_TOLERANCE)
    assert ("predict_crop", 8) in calls
