import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from scipy import ndimage

from tests.helpers.common import load_image, make_disc_mask, make_noise_image, read_error_line, run_cli, save_image

SHAPE = (120, 160)  # The diagonal is 200 pixels, so boundary errors lie within 4 pixels of an edge.
# The name of class 2, which the page must display without interpreting it as HTML or as a template.
MARKUP_CLASS_NAME = '<img src=x onerror="document.title=1">&amp;{{7*7}}'
CAT = make_disc_mask(SHAPE, (60, 40), 25)
DOG = make_disc_mask(SHAPE, (40, 120), 12)
SMALL_BLOB = make_disc_mask(SHAPE, (100, 120), 5)
DILATED_CAT = ndimage.binary_dilation(CAT, np.ones((3, 3)), 2)
TRUTH = np.uint8(CAT + 2 * DOG)


def run_diagnose(directory):
    """Diagnoses `directory`/predictions against `directory`/data. Returns the report, or None if the command fails."""
    flags = f"--data={directory / 'data'}", f"--predictions={directory / 'predictions'}", f"--out={directory}"
    if run_cli("diagnose", *flags) != 0:
        return None
    return json.loads((directory / "diagnosis.json").read_text())


@pytest.fixture
def diagnose_mask(tmp_path):
    """A function that diagnoses one predicted label map."""

    def diagnose(predicted, truth=TRUTH):
        save_image(tmp_path / "data" / "images" / "<b>é.png", make_noise_image(0, SHAPE))
        save_image(tmp_path / "data" / "masks" / "<b>é.png", truth)
        (tmp_path / "data" / "classes.txt").write_text(f"background\ncat\n{MARKUP_CLASS_NAME}")
        save_image(tmp_path / "predictions" / "<b>é.png", np.uint8(predicted))
        return run_diagnose(tmp_path)

    return diagnose


@pytest.mark.parametrize(
    ("predicted", "boundary_pixels", "category_pixels"),
    [
        pytest.param(TRUTH, 0, 0, id="correct"),
        pytest.param(DILATED_CAT + 2 * DOG, DILATED_CAT.sum() - CAT.sum(), 0, id="dilated"),
        pytest.param(TRUTH + SMALL_BLOB, 0, SMALL_BLOB.sum(), id="false_positive"),
        pytest.param(CAT, 0, DOG.sum(), id="false_negative"),
        pytest.param(CAT + DOG, 0, DOG.sum(), id="wrong_class"),
        pytest.param(
            DILATED_CAT + SMALL_BLOB, DILATED_CAT.sum() - CAT.sum(), SMALL_BLOB.sum() + DOG.sum(), id="combined"
        ),
    ],
)
def test_injected_errors_are_counted_exactly(diagnose_mask, predicted, boundary_pixels, category_pixels):
    report = diagnose_mask(predicted)
    assert (report["boundary_pixels"], report["category_pixels"]) == (boundary_pixels, category_pixels)
    assert sum(counts["category_pixels"] for counts in report["sizes"].values()) == category_pixels
    expected_kind = "category" if category_pixels else "boundary" if boundary_pixels else None
    assert (report["treatment"] or {}).get("kind") == expected_kind


def test_report_has_exact_scores_gains_confusions_and_sizes(diagnose_mask):
    predicted = DILATED_CAT | DOG | SMALL_BLOB
    report = diagnose_mask(predicted)
    cat_area, dilated_area, dog_area, blob_area = (int(mask.sum()) for mask in (CAT, DILATED_CAT, DOG, SMALL_BLOB))
    miou, gains = report["miou"], report["miou_gain"]
    assert miou == pytest.approx(50 * cat_area / (dilated_area + dog_area + blob_area))
    assert miou + gains["boundary"] == pytest.approx(50 * cat_area / (cat_area + dog_area + blob_area))
    assert miou + gains["category"] == pytest.approx(50 * cat_area / dilated_area + 50)

    cat_result, dog_result = report["classes"]
    assert cat_result["marked_on"] == [
        {"class": MARKUP_CLASS_NAME, "pixels": dog_area},
        {"class": None, "pixels": blob_area},
    ]
    assert dog_result["missed_as"] == [{"class": "cat", "pixels": dog_area}]
    true_band, predicted_band = (mask & ~ndimage.binary_erosion(mask, np.ones((3, 3)), 4) for mask in (CAT, predicted))
    boundary_iou = 100 * np.sum(true_band & predicted_band) / np.sum(true_band | predicted_band)
    assert cat_result["boundary_iou"] == pytest.approx(boundary_iou)
    # The values are the object count, the objects' area, the boundary errors and the category errors.
    assert {size: list(counts.values()) for size, counts in report["sizes"].items()} == {
        "small": [0, 0, 0, blob_area],
        "medium": [1, dog_area, 0, dog_area],
        "large": [1, cat_area, dilated_area - cat_area, 0],
    }


def test_ignored_pixels_are_not_counted(diagnose_mask):
    report = diagnose_mask(TRUTH + SMALL_BLOB, np.uint8(TRUTH + 255 * SMALL_BLOB))
    assert (report["category_pixels"], report["miou"], report["pixels"]) == (0, 100, TRUTH.size - SMALL_BLOB.sum())


@pytest.mark.parametrize(
    ("predicted", "message"), [(TRUTH[1:], "own size"), (255 * CAT, "black and white"), (7 * CAT, "lacks: 7")]
)
def test_mask_with_wrong_shape_or_values_is_rejected(diagnose_mask, capsys, predicted, message):
    assert diagnose_mask(predicted) is None
    assert message in read_error_line(capsys)


def test_missing_mask_is_an_error(diagnose_mask, tmp_path, capsys):
    save_image(tmp_path / "data" / "images" / "more.png", make_noise_image(0, SHAPE))
    save_image(tmp_path / "data" / "masks" / "more.png", TRUTH)
    assert diagnose_mask(TRUTH) is None
    assert "no mask for more" in read_error_line(capsys)


def test_binary_masks_take_their_class_from_class_directories(tmp_path):
    for name, mask in (("cat", CAT), ("dog", DOG)):
        save_image(tmp_path / "data" / name / "1.jpg", make_noise_image(0, SHAPE))
        save_image(tmp_path / "data" / name / "1.png", mask)
        save_image(tmp_path / "predictions" / name / "1_pred.png", np.uint8(255 * (mask | SMALL_BLOB)))
    report = run_diagnose(tmp_path)
    assert report is not None
    category_pixels = [(result["class"], result["category_pixels"]) for result in report["classes"]]
    assert category_pixels == [("cat", SMALL_BLOB.sum()), ("dog", SMALL_BLOB.sum())]


@pytest.fixture
def run_on_shapes(shapes_dataset, tmp_path):
    """A function that runs `pcnet evaluate` or `pcnet diagnose` on the shapes dataset, and returns its report."""

    def run(command, *flags):
        assert run_cli(command, f"--data={shapes_dataset}", f"--out={tmp_path}", *flags) == 0
        return json.loads((tmp_path / ("scores.json" if command == "evaluate" else "diagnosis.json")).read_text())

    return run


def test_episodic_miou_matches_evaluate(run_on_shapes, tiny_export):
    flags = f"--model={tiny_export}", "--episodes=60"  # Some episodes are sampled twice.
    report = run_on_shapes("diagnose", *flags)
    assert report["miou"] == pytest.approx(run_on_shapes("evaluate", *flags)["results"][0]["miou"])
    assert report["centre_distance"]["wrong"] > 0


def test_fixed_support_iou_matches_masks_from_segment(run_on_shapes, tiny_export, shapes_dataset, tmp_path):
    save_image(tmp_path / "examples" / "images" / "a.jpg", load_image(shapes_dataset / "images" / "00.png"))
    save_image(tmp_path / "examples" / "masks" / "a.png", load_image(shapes_dataset / "masks" / "00.png"))
    (tmp_path / "examples" / "classes.txt").write_text("background\nred\ngreen")
    flags = f"--model={tiny_export}", f"--support={tmp_path / 'examples'}"
    assert run_cli("segment", *flags, f"--out={tmp_path / 'predictions'}", shapes_dataset / "images") == 0
    model_results = run_on_shapes("diagnose", *flags, "--no-cures")["classes"]
    file_results = run_on_shapes("diagnose", f"--predictions={tmp_path / 'predictions'}")["classes"]
    assert [result["iou"] for result in model_results] == [result["iou"] for result in file_results[:2]]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_page_escapes_names_and_fits_wide_and_narrow_viewports(diagnose_mask, tmp_path):
    diagnose_mask(DILATED_CAT | DOG)
    (tmp_path / "frames.html").write_text("""
        <iframe src="diagnosis.html" width="1200"></iframe><iframe src="diagnosis.html" width="340"></iframe>
        <script>onload = () => document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(
          ({contentDocument: page}) => ({
            overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
            imageWidths: [...page.images].map(image => image.naturalWidth),
            text: page.body.innerText,
          })))</script>""")
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync "
        "--disable-component-update --allow-file-access-from-files --dump-dom"
    ).split()
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    dom = subprocess.check_output(["chromium", *flags, (tmp_path / "frames.html").as_uri()], text=True, timeout=120)
    pages = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert [(page["overflow"], page["imageWidths"]) for page in pages] == [(0, [160] * 3)] * 2
    for text in (MARKUP_CLASS_NAME, "<b>é", "Category errors cost the most"):
        assert text in pages[0]["text"]
    assert "--" not in pages[0]["text"]  # The page suggests no pcnet flags for another model's masks.
