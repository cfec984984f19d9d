"""The public datasets of docs/results.md. These tests run only if PCNET_DATA is set."""

import json

import numpy as np
import pytest

from pcnet_jax.data import class_names, split_files
from pcnet_jax.data.io import images
from pcnet_jax.data.loading import load_dataset
from tests.helpers.common import compute_iou, load_image, run_cli


@pytest.mark.parametrize(
    ("name", "sample_count", "class_count"),
    [
        ("coco", 415, 80),
        ("coco_yolo", 126, 71),
        ("caltech", 1620, 81),
        ("clothing", 400, 58),
        ("boards", 250, 32),
        ("voc2007", 209, 20),
    ],
)
def test_sample_counts_class_counts_and_areas_are_correct(real_data_directory, name, sample_count, class_count):
    dataset = load_dataset(real_data_directory / name)
    assert (len(dataset.samples), len(dataset.classes)) == (sample_count, class_count)
    for sample in dataset.samples[::20]:
        labels = sample.read()[1]
        assert sample.class_areas == {label: np.sum(labels == label) for label in dataset.classes if label in labels}


def test_built_in_coco_names_match_the_dataset(real_data_directory):
    assert tuple(load_dataset(real_data_directory / "coco").classes.values()) == class_names.COCO


def test_rasterization_matches_the_labelme_converter(real_data_directory):
    dataset = load_dataset(real_data_directory / "labelme")
    labels = next(sample for sample in dataset.samples if sample.name.startswith("embedded")).read()[1]
    expected = load_image(real_data_directory / "labelme" / "expected" / "apc2016_obj3.png")
    names = (real_data_directory / "labelme" / "expected" / "apc2016_obj3.txt").read_text().split()
    for expected_label, name in enumerate(names[1:], start=1):
        assert compute_iou(labels == min(dataset.find_labels(name)), expected == expected_label) > 0.99
    assert len([sample.read() for sample in dataset.samples]) == 5


def test_all_exif_orientations_agree(real_data_directory):
    upright_images = [
        images.read_image(real_data_directory / "exif" / f"Landscape_{index}.jpg").astype(int) for index in range(1, 9)
    ]
    assert max(np.abs(image - upright_images[0]).mean() for image in upright_images) < 10


def test_pascal_5i_split_lists_match_voc_2007_images(real_data_directory):
    dataset = load_dataset(real_data_directory / "voc2007")
    listed_lines = {
        line
        for file in (real_data_directory / "splits" / "pascal" / "val").iterdir()
        for line in file.read_text().split()
    }
    pairs = split_files.read_split_list(dataset, real_data_directory / "splits" / "pascal" / "val").pairs
    available_lines = {f"2007_{sample.name}__{label:02}" for sample in dataset.samples for label in sample.class_areas}
    matched_lines = {f"2007_{dataset.samples[index].name}__{label:02}" for label, index in pairs}
    assert matched_lines == listed_lines & available_lines != set()


@pytest.mark.parametrize(
    ("name", "shots", "episodes", "min_miou"), [("voc2007", 1, 60, 70), ("fields/steel", 5, 18, 55)]
)
@pytest.mark.slow
@pytest.mark.usefixtures("xla_optimizations")
def test_default_model_reaches_minimum_miou_on_real_images(
    real_data_directory, tmp_path, name, shots, episodes, min_miou
):
    options = [
        f"--data={real_data_directory / name}",
        f"--shots={shots}",
        f"--episodes={episodes}",
        "--no-zoom",
        "--queries=6",
    ]
    assert run_cli("evaluate", *options, f"--out={tmp_path}") == 0
    assert json.loads((tmp_path / "scores.json").read_text())["results"][0]["miou"] > min_miou
