"""`PromptSegmenter`, and its parity with SAM 2.1 in `transformers`."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from PIL import Image

from pcnet_jax import PcnetError, PromptSegmenter
from pcnet_jax.app import prompt_edits
from pcnet_jax.app.annotations import ImageAnnotations
from pcnet_jax.inference.prompts import prompt_segmenter
from pcnet_jax.models.backbones.base import normalise
from pcnet_jax.models.sam.mask_decoder import to_nested_order
from pcnet_jax.models.sam.prompt_encoder import PointType, SamPrompt
from pcnet_jax.structures import components
from tests.helpers.common import compute_iou, compute_relative_error, make_disc_mask, make_noise_image, run_cli
from tests.helpers.prompt_scene import BLUE_MASK, IMAGE, RED_MASK, SHAPE

pytestmark = pytest.mark.usefixtures("xla_optimizations")


def load_reference_model(transformers, image_size):
    repository, _, revision = prompt_segmenter.WEIGHTS.partition("@")
    config = transformers.Sam2Config.from_pretrained(repository, revision=revision)
    config.prompt_encoder_config.image_size = image_size
    config.vision_config.backbone_feature_sizes = [[image_size // stride] * 2 for stride in (4, 8, 16)]
    config.mask_decoder_config.dynamic_multimask_via_stability = False
    return transformers.Sam2Model.from_pretrained(repository, revision=revision, config=config).eval()


@pytest.mark.slow
def test_features_and_logits_match_transformers(sam):
    """At an input size of 256 the attention windows need padding, as they do at the original size of 1024."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from matplotlib import cbook

    size = sam.image_size
    reference = load_reference_model(transformers, size)
    image = np.asarray(Image.open(cbook.get_sample_data("grace_hopper.jpg")).resize((size, size)))
    (features,) = sam.embed(image).crop_features.values()
    with torch.inference_mode():
        expected_maps = reference.get_image_embeddings(torch.tensor(np.array(normalise(image))).permute(2, 0, 1)[None])
    for feature_map, expected_map, level_count in zip(features.maps, expected_maps, (2, 1, 0), strict=True):
        (expected,) = to_nested_order(expected_map.permute(0, 2, 3, 1).numpy(), level_count)
        assert compute_relative_error(feature_map, expected) < 1e-4

    mask_logits = np.float32(8 * make_disc_mask((size // 4, size // 4), (25, 32), 14) - 4)
    two_points, box_corners = [[128.0, 90.0], [30.0, 200.0]], [[70.0, 20.0], [190.0, 170.0]]
    for points, corners, has_mask in [
        (two_points, [], False),
        ([], box_corners, False),
        (two_points, box_corners, True),
    ]:
        reference_inputs, point_types = {}, []
        if points:
            reference_inputs |= {"input_points": [[points]], "input_labels": [[[1, 0]]]}
            point_types += [1, 0]
        if corners:
            reference_inputs["input_boxes"] = [[np.ravel(corners).tolist()]]
            point_types += [PointType.TOP_LEFT, PointType.BOTTOM_RIGHT]
        if has_mask:
            reference_inputs["input_masks"] = mask_logits[None, None]
        with torch.inference_mode():
            tensors = {name: torch.tensor(value) for name, value in reference_inputs.items()}
            outputs = [
                reference(image_embeddings=expected_maps, multimask_output=multimask, **tensors)
                for multimask in (False, True)
            ]

        # The coordinates of the end and padding tokens must have no effect.
        xy = np.float32([*points, *corners, (9, 9), (9, 9)]) + 0.5
        point_types += [PointType.END, PointType.PADDING]
        prompt = SamPrompt(xy / size, np.array(point_types), mask_logits, np.array(has_mask))
        module = sam.feature_extractor.backbone.architecture
        logits, scores = prompt_segmenter.decode_masks(module, sam.get_decoder_params(), features.maps, prompt)
        assert compute_relative_error(logits, np.concatenate([output.pred_masks[0, 0] for output in outputs])) < 1e-4
        assert compute_relative_error(scores, np.concatenate([output.iou_scores[0, 0] for output in outputs])) < 1e-4


def test_refine_suggestion_replaces_a_mask_only_if_sam_agrees(sam):
    inexact_mask, left_half = make_disc_mask(SHAPE, (41, 52), 23), BLUE_MASK & (np.arange(SHAPE[1]) < 120)
    crescent_mask = left_half & ~np.roll(left_half, 6, 1)
    instances = [
        dataclasses.replace(next(components.find_components(mask)), id=instance_id)
        for instance_id, mask in enumerate([inexact_mask, crescent_mask], start=1)
    ]
    suggestion = ImageAnnotations(SHAPE, "suggested", instances, frozenset({1, 2}))
    refined = prompt_edits.refine_suggestion(functools.partial(sam.segment, IMAGE), suggestion)
    red_instance, blue_instance = refined.instances
    assert compute_iou(inexact_mask, RED_MASK) < 0.86
    assert compute_iou(red_instance.mask, RED_MASK) > 0.95
    assert red_instance.id in refined.suggested_ids
    assert blue_instance is instances[1]


def test_point_and_box_prompts_segment_their_object_without_compiling(sam):
    embedding, compilations = sam.embed(IMAGE), []
    max_points, labels = [(50 + offset, 40) for offset in range(19)] + [(120, 80)], [1] * 19 + [0]
    with jax.log_compiles(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("jax._src.compiler.compile_or_get_cached", lambda *args, **_: compilations.append(args))
        from_point = sam.segment(embedding, points=[(50, 40)])
        from_points = sam.segment(embedding, points=max_points, labels=labels, logits=from_point.logits)
        from_box = sam.segment(embedding, box=(98, 58, 143, 103))
    assert not compilations
    assert compute_iou(from_point.mask, RED_MASK) > 0.93
    assert compute_iou(from_points.mask, RED_MASK) > 0.93
    assert compute_iou(from_box.mask, BLUE_MASK) > 0.93
    assert 0.8 < from_point.score <= 1
    assert [alternative.mask.shape for alternative in from_point.alternatives] == [SHAPE] * 2
    np.testing.assert_array_equal(sam.segment(IMAGE, points=[(50, 40)]).mask, from_point.mask)


def test_small_object_in_a_large_image_is_segmented_on_a_crop(sam):
    shape = (2000, 3000)
    image = np.repeat(120 + make_noise_image(1, shape)[..., :1] // 32, 3, axis=-1)
    expected = make_disc_mask(shape, (1990, 700), 9) | make_disc_mask(shape, (300, 2200), 9)
    image[expected] = (200, 170, 40)
    embedding = sam.embed(image)
    from_point = sam.segment(embedding, points=[(2200, 300)])
    from_box = sam.segment(embedding, box=(691, 1981, 710, 2000))
    assert compute_iou(from_point.mask | from_box.mask, expected) > 0.8


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({}, "needs a foreground point or a box"),
        ({"points": [(5, 5)], "labels": [0]}, "needs a foreground point or a box"),
        ({"points": [(160, 5)]}, r"\(160, 5\) is outside the image, which is 160 × 120"),
        ({"points": (5, 5)}, "points must be a list of"),
        ({"points": [(5, np.nan)]}, "points must be a list of"),
        ({"points": [(5, 5)], "labels": [1, 0]}, "for each point"),
        ({"points": [(5, 5)], "labels": [2]}, "labels must be 1 for foreground"),
        ({"points": [(5, 5)] * 21}, "at most 20"),
        ({"box": (9, 9, 9, 20)}, "is empty"),
        ({"box": (200, 9, 220, 20)}, "outside the image"),
        ({"points": [(5, 5)], "logits": np.zeros((64, 64))}, "logits must be"),
    ],
)
def test_invalid_prompt_is_rejected(sam, prompt, message):
    with pytest.raises(PcnetError, match=message):
        sam.segment(IMAGE, **prompt)


@pytest.mark.slow
def test_bundled_sam_loads_offline(tmp_path, monkeypatch, tiny_export, sam):
    assert run_cli("export", f"--model={tiny_export}", "--bundle", "--with_sam", f"--out={tmp_path / 'bundle'}") == 0
    monkeypatch.setenv("PCNET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: 1 / 0)
    with pytest.raises(PcnetError, match=r"Could not download facebook/sam2.*--with_sam"):
        PromptSegmenter.load(tiny_export)
    bundled = PromptSegmenter.load(tmp_path / "bundle", image_size=256, precision="float32")
    assert bundled.segment(IMAGE, points=[(50, 40)]).score == sam.segment(IMAGE, points=[(50, 40)]).score
