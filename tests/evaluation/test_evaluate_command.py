import collections
import json

import numpy as np
import pytest

from tests.helpers.common import CLASS_COLORS, make_shapes_scene, read_error_line, run_cli, write_shapes_dataset


def run_evaluate(model_path, dataset_path, output_directory, *flags):
    """Runs `pcnet evaluate`, and returns the content of scores.json."""
    arguments = f"--model={model_path}", f"--data={dataset_path}", f"--out={output_directory}"
    assert run_cli("evaluate", *arguments, *flags) == 0
    return json.loads((output_directory / "scores.json").read_text())


def count_reference_pixels(segmenter, episode, shots, threshold):
    """Returns the foreground intersection and union, and the background's, for an entry of `episode_list`."""
    label = list(CLASS_COLORS).index(episode["class"]) + 1
    images, label_maps = zip(*(make_shapes_scene(int(name)) for name in episode["supports"][:shots]), strict=True)
    support = segmenter.encode(images, [np.where(np.isin(labels, (label, 255)), labels, 0) for labels in label_maps])
    query, labels = make_shapes_scene(int(episode["query"]))
    is_valid = labels != 255
    predicted = segmenter.segment(query, support).probability[0][is_valid] > threshold
    truth = labels[is_valid] == label
    return [np.sum(mask) for mask in (predicted & truth, predicted | truth, ~predicted & ~truth, ~predicted | ~truth)]


def test_episodic_scores_match_reference_computation(tiny_segmenter, tiny_export, shapes_dataset, tmp_path):
    report = run_evaluate(tiny_export, shapes_dataset, tmp_path, "--shots=1,2", "--episodes=60", "--threshold=0.3")
    episodes = report["episode_list"]
    assert len({(episode["class"], episode["query"], episode["supports"][0]) for episode in episodes}) < 60
    for result in report["results"]:
        class_sums = {name: np.zeros(4) for name in CLASS_COLORS}
        for episode in episodes:
            class_sums[episode["class"]] += count_reference_pixels(
                tiny_segmenter, episode, result["shots"], threshold=0.3
            )
        class_ious = [100 * intersection / union for intersection, union, _, _ in class_sums.values()]
        intersection, union, background_intersection, background_union = sum(class_sums.values())
        fb_iou = 50 * (intersection / union + background_intersection / background_union)
        assert intersection > 0
        assert result["miou"] == pytest.approx(np.mean(class_ious), abs=0.05)
        assert result["fb_iou"] == pytest.approx(fb_iou, abs=0.05)
        assert result["miou_interval"][0] <= result["miou"] <= result["miou_interval"][1]
    assert report["trained_on"] == ["red", "green", "blue"]


def test_folds_are_scored_separately_and_averaged(tiny_export, shapes_dataset, tmp_path):
    (result,) = run_evaluate(tiny_export, shapes_dataset, tmp_path, "--fold=all", "--episodes=2", "--protocol=hsnet")[
        "results"
    ]
    assert [list(fold["class_iou"]) for fold in result["folds"]] == [[name] for name in CLASS_COLORS]
    assert result["miou"] == pytest.approx(np.mean([fold["miou"] for fold in result["folds"]]))


def test_fixed_support_is_scored_on_all_other_images(tiny_segmenter, tiny_export, shapes_dataset, tmp_path):
    support_directory = write_shapes_dataset(tmp_path / "examples", 2)
    report = run_evaluate(tiny_export, shapes_dataset, tmp_path, f"--support={support_directory}")
    (result,) = report["results"]
    support, query_scenes = (
        tiny_segmenter.encode(support_directory),
        [make_shapes_scene(index) for index in range(2, 16)],
    )
    false_alarms, misses = [], []
    for image, truth in query_scenes:
        mask = np.where(truth == 255, 0, tiny_segmenter.segment(image, support).mask)
        false_alarms += [label in mask for label in (1, 2, 3) if label not in truth]
        misses += [label not in mask[truth == label] for label in (1, 2, 3) if label in truth]
    assert report["left_out"]["copies_of_the_examples"] == ["00", "01"]
    assert result["false_alarm_rate"] == pytest.approx(100 * np.mean(false_alarms))
    assert result["miss_rate"] == pytest.approx(100 * np.mean(misses))

    blue_image_count = sum(3 in truth for _, truth in query_scenes)
    for row in result["sweep"]:
        empty_mask_count = sum(
            not tiny_segmenter.segment(image, support, threshold=row["threshold"]).mask[truth != 255].any()
            for image, truth in query_scenes
        )
        assert row["photo_errors"] == {"misses": empty_mask_count, "shown": 14, "false_alarms": 0, "absent": 0}
        assert row["class_errors"]["blue"]["shown"] == blue_image_count


def test_queries_share_a_support_set_that_excludes_them(tiny_export, shapes_dataset, tmp_path):
    report = run_evaluate(tiny_export, shapes_dataset, tmp_path, "--shots=2", "--episodes=12", "--queries=3")
    episodes = report["episode_list"]
    assert (len(episodes), report["model_settings"]["adapt"]) == (12, False)
    for start in range(0, 12, 3):
        group = episodes[start : start + 3]
        ((_, support_names),) = {(episode["class"], tuple(episode["supports"])) for episode in group}
        assert len({episode["query"] for episode in group} - set(support_names)) == 3


@pytest.mark.parametrize("has_fixed_support", [False, True])
def test_feature_cache_extracts_every_image_once_across_runs(
    tiny_export, shapes_dataset, tmp_path, backbone_inputs, has_fixed_support
):
    flags = ["--shots=1,2", "--episodes=16"]
    if has_fixed_support:
        flags = [f"--support={write_shapes_dataset(tmp_path / 'examples', 2)}"]
    report = run_evaluate(tiny_export, shapes_dataset, tmp_path, *flags)
    assert run_evaluate(tiny_export, shapes_dataset, tmp_path, *flags) == report
    assert set(collections.Counter(backbone_inputs).values()) == {1}
    assert run_evaluate(tiny_export, shapes_dataset, tmp_path, *flags, "--feature_cache_gb=0") == report
    assert min(collections.Counter(backbone_inputs).values()) > 1


def test_class_without_an_episode_is_reported(tiny_export, shapes_dataset, tmp_path):
    list_path = tmp_path / "test.txt"
    list_path.write_text("\n".join(CLASS_COLORS))
    report = run_evaluate(
        tiny_export, shapes_dataset, tmp_path, "--protocol=dcama", f"--list={list_path}", "--episodes=3"
    )
    (unsampled_class,) = report["left_out"]["classes_that_no_episode_reached"]
    assert {unsampled_class, *report["results"][0]["class_iou"]} == set(CLASS_COLORS)


@pytest.mark.parametrize("command", ["evaluate", "diagnose"])
def test_unknown_class_is_rejected_before_loading_the_model(shapes_dataset, tmp_path, capsys, command):
    assert (
        run_cli(command, f"--model={tmp_path}", f"--data={shapes_dataset}", f"--out={tmp_path}", "--classes=rde") == 1
    )
    assert "--classes names rde" in read_error_line(capsys)


def test_too_few_images_for_the_shot_count_is_an_error(tiny_export, shapes_dataset, tmp_path, capsys):
    assert (
        run_cli("evaluate", f"--model={tiny_export}", f"--data={shapes_dataset}", f"--out={tmp_path}", "--shots=20")
        == 1
    )
    assert "too few images of red, green, blue, cyan" in read_error_line(capsys)
