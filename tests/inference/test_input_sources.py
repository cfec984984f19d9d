"""The Python API accepts open files and directories as well as paths."""

import io

import numpy as np


def test_segmenter_accepts_file_objects_and_directories(tiny_segmenter, shapes_dataset):
    image, mask = (io.BytesIO((shapes_dataset / kind / "00.png").read_bytes()) for kind in ("images", "masks"))
    support = tiny_segmenter.encode(image, mask)
    assert (
        support.examples_fingerprint
        == tiny_segmenter.encode(shapes_dataset / "images/00.png", shapes_dataset / "masks/00.png").examples_fingerprint
    )
    results = list(tiny_segmenter.segment_all(shapes_dataset / "images", support))
    assert len(results) == 16
    np.testing.assert_array_equal(results[0].mask, tiny_segmenter.segment(image, support).mask)
