"""Each common mask encoding maps to the expected classes and label map."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

from pcnet_jax import PcnetError
from pcnet_jax.data.class_names import build_palette
from pcnet_jax.data.dataset import ReadOptions
from pcnet_jax.data.formats.mask_images import read_pairs
from pcnet_jax.structures.label_maps import IGNORE_INDEX
from tests.helpers.common import compute_iou, make_disc_mask, make_noise_image, save_image

DISC_MASK = make_disc_mask()
WHITE_DISC_MASK = DISC_MASK.astype(np.uint8) * 255


def read_masks(*masks, **options):
    """Reads `masks` as one dataset, checks its class areas, and returns its classes and label maps."""
    dataset = read_pairs("set", "", {str(i): (None, mask) for i, mask in enumerate(masks)}, ReadOptions(**options))
    labels = [sample.read_label_map() for sample in dataset.samples]
    for sample, label_map in zip(dataset.samples, labels, strict=True):
        assert sample.class_areas == {
            label: np.sum(label_map == label) for label in set(np.unique(label_map)) - {0, IGNORE_INDEX}
        }
    return dict(dataset.classes), labels


def colorize_mask(mask, color):
    return (mask[..., None] * color).astype(np.uint8)


def make_palette_image(indices, colors):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.array(colors, np.uint8).tobytes())
    return image


def make_mask_with_stray_pixels(color):
    rgb = colorize_mask(DISC_MASK, (1, 1, 1))
    rgb[2, 3] = rgb[22, 30] = color
    return rgb


BINARY_ENCODINGS = {
    "bool": DISC_MASK,
    "0/1": DISC_MASK.astype(np.uint8),
    "0/255": WHITE_DISC_MASK,
    "16-bit": DISC_MASK.astype(np.uint16) * 65535,
    "16-bit 0/1": DISC_MASK.astype(np.uint16),
    "float": DISC_MASK.astype(np.float32),
    "probability": np.where(DISC_MASK, 0.9, 0.2).astype(np.float32),
    "palette": make_palette_image(DISC_MASK, build_palette()),
    "palette with white first": make_palette_image(~DISC_MASK, [(255, 255, 255), (0, 0, 0)]),
    "RGB white": colorize_mask(DISC_MASK, (255, 255, 255)),
    "RGB 0/1, green stray": make_mask_with_stray_pixels((0, 1, 0)),
    "RGB 0/1, bright stray": make_mask_with_stray_pixels((200, 37, 90)),
    "color on black": colorize_mask(DISC_MASK, (0, 0, 130)),
    "alpha over black": np.dstack([colorize_mask(DISC_MASK, (0, 0, 0)), WHITE_DISC_MASK]),
    "alpha over white": np.dstack([np.full((48, 64, 3), 255, np.uint8), WHITE_DISC_MASK]),
    "half-transparent red": np.dstack([colorize_mask(DISC_MASK, (255, 0, 0)), WHITE_DISC_MASK // 2]),
    "image with alpha": np.dstack([make_noise_image(0), WHITE_DISC_MASK]),
    "opaque RGBA": np.dstack([colorize_mask(DISC_MASK, (255, 255, 255)), np.full_like(WHITE_DISC_MASK, 255)]),
    "grey and alpha": Image.merge("LA", [Image.new("L", (64, 48)), Image.fromarray(WHITE_DISC_MASK)]),
}


@pytest.mark.parametrize("encoding", BINARY_ENCODINGS)
def test_binary_encodings_give_one_class_in_memory_and_on_disk(tmp_path, encoding):
    path = save_image(
        tmp_path / ("m.tif" if encoding in ("float", "probability") else "m.png"), BINARY_ENCODINGS[encoding]
    )
    for source in (BINARY_ENCODINGS[encoding], path):
        classes, (labels, empty) = read_masks(source, np.zeros((5, 5), np.uint8))
        assert classes == {1: "object"}
        np.testing.assert_array_equal(labels, DISC_MASK)
        assert not empty.any()


@pytest.mark.parametrize("seed", range(12))
def test_antialiased_mask_gives_one_class(tmp_path, seed):
    rng = np.random.default_rng(seed)
    supersampled = Image.fromarray(
        make_disc_mask((384, 512), rng.integers(140, 240, 2), rng.integers(70, 130)).astype(np.uint8) * 255
    )
    expected = np.asarray(supersampled.reduce(8)) > 127
    antialiased = supersampled.resize((64, 48), Image.Resampling.LANCZOS)
    encodings = [
        antialiased,
        supersampled.reduce(8).filter(ImageFilter.GaussianBlur(rng.uniform(0.5, 1.5))),
        antialiased.convert("RGB").quantize(32),
        colorize_mask(np.asarray(antialiased) / 255, (255, 40, 0)),
        np.asarray(antialiased).astype(np.uint16) * 257,
        save_image(tmp_path / "grey.jpg", expected, "L", quality=int(rng.integers(50, 95))),
        save_image(tmp_path / "red.jpg", colorize_mask(expected, (255, 0, 0)), quality=90),
        save_image(tmp_path / "was_jpeg.png", Image.open(tmp_path / "grey.jpg")),
    ]
    for index, encoding in enumerate(encodings):
        classes, (labels,) = read_masks(encoding)
        assert classes == {1: "object"}, index
        assert compute_iou(labels == 1, expected) > 0.9, index


def test_tiny_antialiased_object_is_thresholded():
    mask = np.zeros((40, 40), np.uint8)
    mask[10:13, 10:14] = [[2, 20, 20, 3], [20, 255, 252, 20], [3, 20, 20, 2]]
    classes, (labels, _) = read_masks(mask, WHITE_DISC_MASK)
    assert classes == {1: "object"}
    assert np.argwhere(labels).tolist() == [[11, 11], [11, 12]]


@pytest.mark.parametrize("seed", range(25))
def test_labels_keep_their_values_and_255_is_ignored(seed):
    rng = np.random.default_rng(seed)
    values = rng.choice(np.arange(2, 255), rng.integers(2, 40), replace=False)
    block = np.ones((rng.integers(4, 9),) * 2, np.uint8)
    masks = [np.kron(rng.choice([0, 255, *values], (9, 9)).astype(np.uint8), block) for _ in range(3)]
    classes, labels = read_masks(*masks)
    assert set(classes) == set(np.unique(masks)) - {0, 255}
    np.testing.assert_array_equal(labels, np.where(np.equal(masks, 255), np.uint16(IGNORE_INDEX), masks))


def test_thin_label_inside_ignore_region_is_not_antialiasing():
    mask = np.zeros((20, 20), np.uint8)
    mask[8:13], mask[10] = 255, 2
    assert read_masks(mask)[0] == {2: "2"}


def test_thin_objects_with_high_16_bit_labels_are_not_antialiasing():
    mask = np.zeros((20, 20), np.uint16)
    mask[4], mask[12] = 250, 249
    assert set(read_masks(mask)[0]) == {249, 250}


def test_mapping_is_inferred_from_all_masks_of_dataset():
    assert read_masks(DISC_MASK * 7, DISC_MASK * 15)[0] == {7: "7", 15: "15"}
    assert read_masks(DISC_MASK * 1, WHITE_DISC_MASK)[0] == {1: "object"}
    classes, labels = read_masks(colorize_mask(DISC_MASK, (255, 0, 0)), colorize_mask(DISC_MASK, (0, 0, 255)))
    assert classes == {1: "#0000ff", 2: "#ff0000"}
    assert [label_map.max() for label_map in labels] == [2, 1]
    assert read_masks(build_palette()[DISC_MASK * 12], build_palette()[DISC_MASK * 15])[0] == {12: "12", 15: "15"}


def test_ambiguous_255_requires_mask_values_option():
    with pytest.raises(PcnetError, match=r"255 could be the object or the ignore index.*mask_values"):
        read_masks(DISC_MASK * 100, WHITE_DISC_MASK)
    np.testing.assert_array_equal(
        read_masks(DISC_MASK * 100, WHITE_DISC_MASK, mask_values="binary")[1], [DISC_MASK, DISC_MASK]
    )
    np.testing.assert_array_equal(
        read_masks(DISC_MASK * 100, WHITE_DISC_MASK, mask_values="labels")[1],
        [DISC_MASK * 100, DISC_MASK * IGNORE_INDEX],
    )


def test_class_list_overrides_inference():
    classes, labels = read_masks(DISC_MASK * 1, WHITE_DISC_MASK, classes={1: "cat", 2: "dog"})
    assert classes == {1: "cat", 2: "dog"}
    assert labels[1].max() == IGNORE_INDEX
    assert read_masks(DISC_MASK * 100, WHITE_DISC_MASK, classes={100: "cat", 255: "dog"})[1][1].max() == 255
    assert read_masks(WHITE_DISC_MASK, classes={1: "cat"})[1][0].max() == 1
    with pytest.raises(PcnetError, match="class list lacks: 3"):
        read_masks(DISC_MASK * 3, classes={1: "cat", 2: "dog"})


def test_multi_class_jpeg_is_rejected(tmp_path):
    levels = np.kron([[0, 128, 255]], np.ones((64, 60))).astype(np.uint8)
    colors = np.array([(0, 0, 0), (255, 0, 0), (0, 255, 0)], np.uint8)[levels // 127]
    for mask in (levels, colors):
        with pytest.raises(PcnetError, match=r"m\.jpg.*several"):
            read_masks(save_image(tmp_path / "m.jpg", mask))
