"""`Segmenter`'s input forms, saved supports, thresholds and cancellation, with the tiny PCNet."""

import dataclasses
import os
import subprocess
import sys
from concurrent.futures import CancelledError

import numpy as np
import pytest
from PIL import Image

from pcnet_jax import PcnetError, Segmenter
from tests.helpers.common import ROOT, make_shapes_scene, save_image

IMAGE, LABEL_MAP = make_shapes_scene(0)
MASK = LABEL_MAP == 1
QUERY, _ = make_shapes_scene(4)


def test_paths_pil_images_arrays_and_directories_give_equal_results(tiny_segmenter, tmp_path):
    image_path = save_image(tmp_path / "images" / "a.png", IMAGE)
    mask_path = save_image(tmp_path / "masks" / "a.png", MASK)
    expected = tiny_segmenter.segment(QUERY, tiny_segmenter.encode([IMAGE], [MASK]))
    assert expected.mask.shape == (60, 80)
    assert expected.classes == {1: "object"}
    np.testing.assert_array_equal(expected.mask, expected.probability[0] > 0.5)
    for arguments in [
        (IMAGE, MASK),
        (IMAGE[None], MASK[None]),
        ([str(image_path)], [mask_path]),
        (Image.open(image_path), Image.open(mask_path)),
        (tmp_path,),
    ]:
        result = tiny_segmenter.segment(Image.fromarray(QUERY), tiny_segmenter.encode(*arguments))
        np.testing.assert_array_equal(result.probability, expected.probability)


@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (333, 17)])
def test_result_has_the_shape_of_a_grayscale_query(tiny_segmenter, shape):
    result = tiny_segmenter.segment(np.zeros(shape, np.uint8), tiny_segmenter.encode(IMAGE, LABEL_MAP))
    assert (result.mask.shape, result.probability.shape) == (shape, (2, *shape))


def test_segment_all_accepts_an_iterator_that_reuses_its_buffer(tiny_segmenter):
    frames = [make_shapes_scene(index)[0] for index in range(4)]

    def iter_frames():
        buffer = np.empty_like(IMAGE)
        for frame in frames:
            buffer[:] = frame
            yield buffer

    support = tiny_segmenter.encode(IMAGE, MASK)
    results = list(tiny_segmenter.segment_all(iter_frames(), support))
    for frame, result in zip(frames, results, strict=True):
        np.testing.assert_array_equal(result.probability, tiny_segmenter.segment(frame, support).probability)


def test_encode_accepts_an_empty_mask_unless_a_class_has_no_pixels(tiny_segmenter):
    empty_mask = np.zeros_like(MASK)
    assert list(tiny_segmenter.encode([IMAGE, QUERY], [MASK, empty_mask]).classes) == [1]
    with pytest.raises(PcnetError, match="Every support mask is empty"):
        tiny_segmenter.encode(IMAGE, empty_mask)
    with pytest.raises(PcnetError, match="has a pixel of dog"):
        tiny_segmenter.encode(IMAGE, MASK, classes={1: "cat", 2: "dog"})


def test_encode_rejects_unequal_image_and_mask_counts(tiny_segmenter):
    with pytest.raises(PcnetError, match="same length >= 1, got 2 and 1"):
        tiny_segmenter.encode([IMAGE, QUERY], [MASK])


def test_saved_support_loads_only_with_its_model_and_image_size(tiny_segmenter, tiny_export, tmp_path):
    path, support = tmp_path / "support.safetensors", tiny_segmenter.encode(IMAGE, LABEL_MAP, classes={1: "é", 2: "b"})
    support.save(path)
    loaded = Segmenter.load(tiny_export).load_support(path)
    assert loaded.classes == {1: "é", 2: "b"}
    np.testing.assert_array_equal(
        tiny_segmenter.segment(QUERY, loaded).probability, tiny_segmenter.segment(QUERY, support).probability
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        loaded.classes = {}
    with pytest.raises(PcnetError, match="encoded with image_size=64"):
        Segmenter.load(tiny_export, image_size=96).load_support(path)
    with pytest.raises(PcnetError, match="not a saved support"):
        tiny_segmenter.load_support(tiny_export / "model.json")


def test_threshold_argument_applies_to_one_call(tiny_segmenter):
    support = tiny_segmenter.encode(IMAGE, MASK)
    default = tiny_segmenter.segment(QUERY, support)
    for result in (
        tiny_segmenter.segment(QUERY, support, threshold=0.1),
        *tiny_segmenter.segment_all([QUERY], support, threshold=0.1),
    ):
        np.testing.assert_array_equal(result.mask, default.probability[0] > 0.1)
        assert result.mask.sum() > default.mask.sum()
    np.testing.assert_array_equal(tiny_segmenter.segment(QUERY, support).mask, default.mask)
    with pytest.raises(PcnetError, match="between 0 and 1"):
        tiny_segmenter.segment(QUERY, support, threshold=0)


def test_with_threshold_changes_only_the_copy(tiny_segmenter):
    support, copy = tiny_segmenter.encode(IMAGE, MASK), tiny_segmenter.with_threshold(0.1)
    np.testing.assert_array_equal(
        copy.segment(QUERY, support).mask, tiny_segmenter.segment(QUERY, support, threshold=0.1).mask
    )
    assert copy.settings == tiny_segmenter.settings | {"threshold": 0.1}
    assert tiny_segmenter.threshold == 0.5


def test_cancellation_token_cancels_only_its_call(tiny_segmenter):
    def cancel():
        raise CancelledError

    with pytest.raises(CancelledError):
        tiny_segmenter.encode(IMAGE, MASK, cancellation_token=cancel)
    support = tiny_segmenter.encode(IMAGE, MASK)
    with pytest.raises(CancelledError):
        tiny_segmenter.segment(QUERY, support, cancellation_token=cancel)
    assert tiny_segmenter.segment(QUERY, support).mask.shape == QUERY.shape[:2]


@pytest.mark.slow
def test_load_enables_the_compilation_cache_and_rewrites_a_truncated_entry(tiny_export, shapes_dataset, tmp_path):
    script = (
        "import jax, sys, pcnet_jax; jax.numpy.ones(2) + 1; pcnet_jax.Segmenter.load(sys.argv[1]).encode(sys.argv[2])"
    )
    command = [sys.executable, "-c", script, tiny_export, shapes_dataset]
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment["PCNET_CACHE"] = str(tmp_path)
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
    (entry,) = (tmp_path / "compiled").glob("jit_aggregate*")
    original_size = entry.stat().st_size
    entry.write_bytes(entry.read_bytes()[:100])

    rerun = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True)
    assert (rerun.returncode, b"Error" in rerun.stderr) == (0, False)
    assert entry.stat().st_size > original_size / 2
