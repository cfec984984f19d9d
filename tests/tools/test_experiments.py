import json

import jax
import numpy as np
import pytest
from scipy import stats

from pcnet_jax import load_network
from pcnet_jax.data.episodes import Episode
from pcnet_jax.data.loading import load_dataset
from pcnet_jax.evaluation.episodic import count_episode_pixels
from pcnet_jax.inference import exports
from tests.helpers.common import TINY_RECIPE
from tools.experiments import commands, doctor, prototypes

pytest.importorskip("matplotlib")

from tools.experiments import paper, report


def test_verdict_matches_paired_t_test():
    verdicts = set()
    for seed in range(60):
        rng = np.random.default_rng(seed)
        gains = rng.normal(rng.normal(0, 2), 1, (rng.integers(1, 5), 4))
        t_test = stats.ttest_1samp(gains[0] if len(gains) == 1 else gains.mean(axis=1), 0)
        expected = "within noise" if t_test.pvalue > 0.05 else "held" if t_test.statistic > 0 else "failed"
        assert report.classify_gains(gains) == expected
        verdicts.add(expected)
    assert len(verdicts) == 3
    assert report.classify_gains(np.array([[9.0]])) == "too few runs"


def test_treatment_differences_are_paired_by_seed():
    def make_diagnosis(miou, boundary_pixels):
        return {"miou": miou, "pixels": 200, "boundary_pixels": boundary_pixels, "category_pixels": 20}

    diagnoses_by_arm = {
        "untreated": [make_diagnosis(10, 8), make_diagnosis(30, 4)],
        "both": [make_diagnosis(11, 6), make_diagnosis(31, 4)],
    }
    expected_row = "| both | 21.00 ± 14.14 (+1.00 ± 0.00) | 2.50 ± 0.71 (-0.50 ± 0.71) | 10.00 ± 0.00 (+0.00 ± 0.00) |"
    assert expected_row in doctor.format_results(make_diagnosis(5, 2), diagnoses_by_arm)


@pytest.mark.slow
def test_experiment_trains_every_variant_once_and_reports_its_scores(shapes_dataset, tmp_path, monkeypatch):
    arguments = [
        "temperature",
        f"--data={shapes_dataset}",
        f"--out={tmp_path}",
        "--size=cpu",
        f"--config={TINY_RECIPE}",
    ]
    arguments += ["--seeds=0", "--episodes=4", "--config.train.steps=20", "--config.threshold=0.001"]
    paper.main(arguments)
    run_directory = tmp_path / "T3" / "seed0" / "fold0"
    export = exports.read_export(run_directory / "model")
    assert export.config["model"]["options"]["temperature"] == 3
    assert "red" not in export.trained_classes
    (result,) = json.loads((run_directory / "scores-1-0" / "scores.json").read_text())["results"]
    assert list(result["class_iou"]) == ["red"]
    assert result["miou"] > 0
    text = (tmp_path / "temperature.md").read_text()
    miou, fb_iou = result["miou"], result["fb_iou"]
    assert f"| T = 3, 1-shot | {miou:.1f} | {miou:.1f} | {fb_iou:.1f} |  | 54.18 |" in text

    monkeypatch.setattr(commands.cli, "main", lambda _: pytest.fail("a finished step ran again"))
    paper.main(arguments)
    assert (tmp_path / "temperature.md").read_text() == text
    with pytest.raises(SystemExit, match="other settings"):
        paper.main([*arguments, "--episodes=5"])


@pytest.mark.slow
def test_prototype_ablation_depends_on_prototype_layer_scale(tiny_segmenter, tiny_export, shapes_dataset):
    dataset, (network, params) = load_dataset(shapes_dataset), load_network(tiny_export)
    episodes = [
        Episode(label, indices[0], (indices[1],)) for label, indices in dataset.group_samples_by_class().items()
    ]

    def measure_with_scale(scale):
        def scale_prototype_layers(path, leaf):
            return leaf * scale if path[0].key.startswith("prototype") else leaf

        head_params = jax.tree.map_with_path(scale_prototype_layers, params["head"])
        return prototypes.measure_ablation(network, params | {"head": head_params}, dataset, episodes)

    disabled, unscaled, amplified = map(measure_with_scale, (0, 1, 1000))
    counts = count_episode_pixels(tiny_segmenter, dataset, episodes, network_size=True)
    expected_miou = np.mean([100 * count.true_positives / count.foreground_union for count in counts])
    assert unscaled.original_miou == pytest.approx(expected_miou, abs=1)
    assert disabled.original_miou == disabled.swapped_miou == disabled.zeroed_miou == unscaled.zeroed_miou
    assert disabled.relative_magnitude == 0
    assert amplified.original_miou != amplified.swapped_miou != amplified.zeroed_miou == unscaled.zeroed_miou
    assert amplified.relative_magnitude == pytest.approx(1000 * unscaled.relative_magnitude, rel=1e-2)
