"""Formats with a mask image for each image."""

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import io as matlab

from pcnet_jax import PcnetError
from pcnet_jax.data.dataset import ReadOptions
from pcnet_jax.data.loading import load_dataset, load_support_dataset
from pcnet_jax.structures.label_maps import IGNORE_INDEX
from tests.helpers.annotation_files import RECTANGLES, SMOOTH_IMAGE, assert_has_rectangles, write_mask_rectangles
from tests.helpers.common import compute_iou, make_disc_mask, make_noise_image, save_image

DISC_MASK = make_disc_mask(centre=(20, 18))
BINARY_MASK = np.where(DISC_MASK, 255, 0).astype(np.uint8)
SQUARE_MASK = np.pad(np.ones((14, 14), bool), ((17, 17), (30, 20)))


def load_single_pair(root, mask, mask_path="masks/a.png", image_path="images/a.jpg", **options):
    save_image(root / image_path, SMOOTH_IMAGE)
    save_image(root / mask_path, mask)
    return load_dataset(root, ReadOptions(**options))


def test_patterns_pair_by_name_not_by_order(tmp_path):
    write_mask_rectangles(tmp_path, "image_{stem}.png", "labels_{stem}.png")
    options = ReadOptions(image_pattern="image_*.png", mask_pattern="labels_*.png")
    assert_has_rectangles(load_dataset(tmp_path, options))
    save_image(tmp_path / "image_a.png", make_noise_image(0))
    save_image(tmp_path / "labels_c.png", make_disc_mask())
    dataset = load_dataset(tmp_path, options)
    assert sorted(sample.name for sample in dataset.samples) == sorted(RECTANGLES)
    assert [problem.rpartition("/")[2] for problem in dataset.problems] == [
        "image_a.png has no labels",
        "labels_c.png has no image",
    ]


def test_mask_of_another_size_is_rejected(tmp_path):
    write_mask_rectangles(tmp_path)
    save_image(tmp_path / "masks" / "b.png", np.ones((64, 48), np.uint8))
    with pytest.raises(PcnetError, match=r"b\.png is for 48 × 64 pixels, but .*b\.JPG has 64 × 48"):
        load_dataset(tmp_path).samples[0].read()


def test_masks_without_value_zero_need_a_named_background(tmp_path):
    with pytest.raises(PcnetError, match="`1: background`"):
        load_single_pair(tmp_path, np.uint8(1 + make_disc_mask()))
    assert len(load_dataset(tmp_path, ReadOptions(mask_values="labels")).classes) == 2
    (tmp_path / "classes.txt").write_text("1: background\n2: disc\n")
    dataset = load_dataset(tmp_path)
    assert dataset.classes == {2: "disc"}
    np.testing.assert_array_equal(dataset.samples[0].read_label_map(), 2 * make_disc_mask())


def test_white_regions_are_a_class_and_white_borders_are_ignored(tmp_path):
    filled = load_single_pair(tmp_path, np.select([SQUARE_MASK, DISC_MASK], [255, 128]).astype(np.uint8))
    assert filled.samples[0].class_areas == {128: np.sum(DISC_MASK & ~SQUARE_MASK), 255: 196}
    dilated_disc = make_disc_mask(centre=(20, 18), radius=16)
    border = load_single_pair(tmp_path, np.select([DISC_MASK, dilated_disc], [128, 255]).astype(np.uint8))
    assert set(np.unique(border.samples[0].read_label_map())) == {0, 128, IGNORE_INDEX}
    for mask in (np.select([SQUARE_MASK, DISC_MASK], [0, 128], 255), np.where(DISC_MASK[..., None], (255, 0, 0), 255)):
        with pytest.raises(PcnetError, match="mostly white"):
            load_single_pair(tmp_path, mask.astype(np.uint8))


def test_interpolated_colors_map_to_the_two_original_classes(tmp_path):
    colours = np.select([SQUARE_MASK[..., None], DISC_MASK[..., None]], [(255, 255, 0), (255, 0, 0)]).astype(np.uint8)
    upsampled_mask = Image.fromarray(colours).resize((128, 96), Image.Resampling.BILINEAR)
    labels = load_single_pair(tmp_path, upsampled_mask).samples[0].read_label_map()
    assert labels.max() == 2
    assert compute_iou(labels[::2, ::2] == 2, SQUARE_MASK) > 0.9
    assert compute_iou(labels[::2, ::2] == 1, DISC_MASK & ~SQUARE_MASK) > 0.9


def test_instance_ids_are_not_read_as_classes(tmp_path):
    cells = np.kron(np.arange(1, 13).reshape(3, 4), np.pad(np.ones((12, 12)), 2)).astype(np.uint16)
    with pytest.raises(PcnetError, match=r"number objects of one class.*--mask_values=binary"):
        load_single_pair(tmp_path / "ids", cells)
    assert len(load_single_pair(tmp_path / "ids", cells, mask_values="labels").classes) == 12
    cellpose_dataset = load_single_pair(tmp_path / "cellpose", cells, "a_cp_masks.png", "a.tif")
    assert cellpose_dataset.samples[0].class_areas == {1: 12 * 144}


@pytest.mark.parametrize(
    "table",
    [
        "Pixel Value, Class,\n0, background,\n2, disc,",
        'sep=;\n"Pixel Value";"Class";"Note"\n"0.0";"background";""\n;;\n"2.0";"disc";"a, b"',
        "Class,Pixel Value\ndisc,2",
        "Pixel Value\t Class\r\n2\t disc",
    ],
)
def test_roboflow_class_table_is_read_after_spreadsheet_reformatting(tmp_path, table):
    (tmp_path / "_classes.csv").write_text(table)
    assert load_single_pair(tmp_path, DISC_MASK * np.uint8(2), "a_mask.png", "a.jpg").classes == {2: "disc"}


def test_binary_mask_in_the_voc_layout_gets_no_voc_class_name(tmp_path):
    dataset = load_single_pair(tmp_path, BINARY_MASK, "SegmentationClass/a.png", "JPEGImages/a.jpg")
    assert dataset.classes == {1: "object"}


def test_roboflow_split_is_read_with_its_class_table(tmp_path):
    (tmp_path / "valid").mkdir()
    (tmp_path / "valid/_classes.csv").write_text("Pixel Value, Class\n0, background\n1, bolt\n2, disc")
    dataset = load_single_pair(tmp_path, DISC_MASK * np.uint8(2), "valid/a_mask.png", "valid/a.jpg", split="val")
    assert (dataset.classes[2], dataset.samples[0].class_areas) == ("disc", {2: DISC_MASK.sum()})


def test_int64_tiff_and_matlab_masks_are_read(tmp_path):
    for name in ("wide/images/a.jpg", "sbd/img/a.jpg"):
        save_image(tmp_path / name, SMOOTH_IMAGE)
    for name in ("wide/masks", "sbd/cls"):
        (tmp_path / name).mkdir()
    tifffile.imwrite(tmp_path / "wide/masks/a.tif", DISC_MASK * np.int64(8))
    matlab.savemat(
        tmp_path / "sbd/cls/a.mat", {"GTcls": {"Segmentation": DISC_MASK * np.uint8(8), "CategoriesPresent": [8]}}
    )
    for name in ("wide", "sbd"):
        np.testing.assert_array_equal(load_dataset(tmp_path / name).samples[0].read_label_map(), DISC_MASK * 8)


def test_images_below_a_side_by_side_pair_are_reported_as_skipped(tmp_path):
    save_image(tmp_path / "KIND" / "Imgs" / "b.jpg", SMOOTH_IMAGE)
    assert load_single_pair(tmp_path, BINARY_MASK, "cover.png", "cover.jpg").problems[0].startswith("1 images under")


@pytest.mark.parametrize(("subdirectory", "negative_count"), [("", 2), ("test", 1)])
def test_mvtec_has_one_class_per_defect_and_good_images_as_negatives(tmp_path, subdirectory, negative_count):
    for index, name in enumerate(["test/scratch", "test/stain", "test/good", "train/good"]):
        save_image(tmp_path / name / "000.png", make_noise_image(index))
    for name in ("scratch", "stain"):
        save_image(tmp_path / "ground_truth" / name / "000_mask.png", make_disc_mask())
    dataset = load_support_dataset(tmp_path / subdirectory)
    assert dataset.classes == {1: "scratch", 2: "stain"}
    np.testing.assert_array_equal(
        [sample.read()[1] for sample in dataset.samples],
        [make_disc_mask(), 2 * make_disc_mask(), *[0 * make_disc_mask()] * negative_count],
    )


@pytest.mark.slow
def test_fss1000_irregular_files_are_read_as_in_dcama(tmp_path):
    torch = pytest.importorskip("torch")
    for number in range(1, 6):
        save_image(tmp_path / "abacus" / f"{number}.jpg", make_noise_image(number))
        save_image(tmp_path / "abacus" / f"{number}.png", make_disc_mask((70, 50)) if number == 2 else make_disc_mask())
    save_image(tmp_path / "abacus" / "1.jpeg", make_noise_image(9, (20, 20)))
    samples = load_dataset(tmp_path).samples
    mismatched_mask = torch.tensor(make_disc_mask((70, 50))).float()
    expected = torch.nn.functional.interpolate(mismatched_mask[None, None], (48, 64))[0, 0]
    np.testing.assert_array_equal(
        [sample.read()[1] for sample in samples], [make_disc_mask(), expected.numpy(), *[make_disc_mask()] * 3]
    )
