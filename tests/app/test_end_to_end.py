"""The page in Chromium, with the real server, SAM and the default model."""

import functools
import shlex

import numpy as np
import pytest
from PIL import ExifTags, Image

from pcnet_jax.data.loading import load_dataset
from tests.helpers.browser import (
    click,
    drag,
    open_browser_page,
    press_keys,
    run_label_server,
    to_screen_position,
    wait_until_idle,
)
from tests.helpers.common import compute_iou, load_image, make_disc_mask, make_noise_image, run_cli, save_image
from tests.helpers.results import assert_outputs_consistent, rasterize_labelme, read_csv_rows

SHAPE = (240, 320)
UNSAFE_CLASS_NAME = "<img src=x onerror=alert(1)>"
OPTIMISED_ENVIRONMENT = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "False"}


def make_scene(index):
    """Returns an image with a red and a blue disc, and their masks."""
    red, blue = make_disc_mask(SHAPE, (70 + 9 * index, 80), 44), make_disc_mask(SHAPE, (160, 230 - 9 * index), 40)
    colours = np.select(
        [red[..., None], blue[..., None]], [(230, 30, 30), (30, 30, 230)], make_noise_image(index, SHAPE) // 16 + 24
    )
    return colours.astype(np.uint8), red, blue


@pytest.mark.slow
def test_annotating_confirming_and_exporting(tmp_path):
    image_directory, label_directory = tmp_path / "images", tmp_path / "images-labels"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save_image(image_directory / "a.jpg", np.rot90(make_scene(0)[0]), exif=exif, quality=95)
    for index, name in enumerate(["b", "c", "e <b>&"], start=1):
        save_image(image_directory / f"{name}.png", make_scene(index)[0])
    save_image(image_directory / "d.png", make_noise_image(9, SHAPE) // 16)
    (image_directory / "f.jpg").write_bytes(b"broken")
    original_contents = {path: path.read_bytes() for path in image_directory.iterdir()}
    _, red, blue = make_scene(0)

    with (
        run_label_server(image_directory, "--no-adapt", **OPTIMISED_ENVIRONMENT) as (server, link),
        open_browser_page() as page,
    ):
        to_screen = functools.partial(to_screen_position, page, SHAPE)
        page.goto(link)
        page.fill("#first-class input", UNSAFE_CLASS_NAME)
        press_keys(page, "Enter")
        page.wait_for_selector("#classes li")
        click(page, to_screen(80, 70))
        assert compute_iou(rasterize_labelme(label_directory / ".drafts" / "a.json") == UNSAFE_CLASS_NAME, red) > 0.95
        assert not (label_directory / "a.json").exists()

        press_keys(page, "n")
        page.keyboard.type("blue")
        press_keys(page, "Enter")
        drag(page, to_screen(186, 116), to_screen(274, 204))
        press_keys(page, "e")
        drag(page, to_screen(230, 100), to_screen(230, 220))
        erased = rasterize_labelme(label_directory / ".drafts" / "a.json")
        assert (erased[160, 230], erased[160, 220], erased[70, 80]) == ("", "blue", UNSAFE_CLASS_NAME)
        press_keys(page, "Control+z", "Control+Shift+z", "Control+z", "Escape", "b")

        # Zooming keeps the pixel under the pointer at the same screen position.
        page.mouse.move(*to_screen(300, 20))
        page.mouse.wheel(0, -1000)
        page.wait_for_timeout(300)
        click(page, to_screen(300, 20))
        dot_mask = (rasterize_labelme(label_directory / ".drafts" / "a.json") == "blue")[:60]
        assert np.argwhere(dot_mask).tolist() == [[20, 300]]
        press_keys(page, "Delete", "f", "c", "Enter")
        saved = rasterize_labelme(label_directory / "a.json")
        assert min(compute_iou(saved == UNSAFE_CLASS_NAME, red), compute_iou(saved == "blue", blue)) > 0.95

        page.wait_for_selector("#image-state.suggested")
        wait_until_idle(page)
        assert not (label_directory / "b.json").exists()
        press_keys(page, "Enter")
        assert compute_iou(rasterize_labelme(label_directory / "b.json") == UNSAFE_CLASS_NAME, make_scene(1)[1]) > 0.8
        press_keys(page, "ArrowRight", "x", "g")
        assert not rasterize_labelme(label_directory / "d.json").any()
        page.wait_for_selector(".card.unreadable")
        page.select_option("#filter-state", "confirmed")
        assert page.locator(".card .name").all_text_contents() == ["a", "b", "d"]
        assert page.locator("#classes .name").all_text_contents() == [UNSAFE_CLASS_NAME, "blue"]

        page.once("dialog", lambda dialog: dialog.accept("red"))
        page.locator("#classes [title=Rename]").first.click()
        wait_until_idle(page)
        assert load_dataset(label_directory).classes == {1: "red", 2: "blue"}

        press_keys(page, "w")
        page.check("[value=coco]")
        page.click("#start-export")
        page.wait_for_selector("#export-command:visible")
        command = shlex.split(page.text_content("#export-command"))
        assert "f.jpg is not a whole" in page.text_content("#export-failures")
        assert page.text_content("#export-status") == "Wrote the results of 5 of 6 images. 1 image failed:"
        press_keys(page, "Escape", "g")

        server.kill()
        server.wait()
        page.once("dialog", lambda dialog: dialog.accept())
        press_keys(page, "ArrowLeft", "x")
        assert page.text_content("#saved") == "Your last change is not saved"

    results_directory = tmp_path / "images-results"
    np.testing.assert_array_equal(
        assert_outputs_consistent(results_directory)["a"], np.where(saved == UNSAFE_CLASS_NAME, "red", saved)
    )
    assert {row["image"][0] for row in read_csv_rows(results_directory) if row["source"] == "reviewed"} == set("abd")
    assert run_cli(*command[1:-2], f"--out={tmp_path / 'new'}", image_directory / "c.png") == 0
    np.testing.assert_array_equal(
        load_image(tmp_path / "new/masks/c.png"), load_image(results_directory / "masks/c.png")
    )
    assert {path: path.read_bytes() for path in image_directory.iterdir()} == original_contents
