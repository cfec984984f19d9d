import numpy as np

from pcnet_jax.evaluation import metrics
from pcnet_jax.storage import files
from tests.helpers.common import run_cli


def test_interval_covers_the_true_miou_with_two_images_per_class():
    rng = np.random.default_rng(0)
    class_names = np.repeat(np.arange(12), 2).astype(str).tolist()
    assert metrics.can_estimate_interval(class_names, range(24))
    covered_count = 0
    for _ in range(300):
        true_positives, zeros = rng.integers(200, 801, 24), np.zeros(24, int)
        counts = np.column_stack([true_positives, 1000 - true_positives, zeros, zeros])
        low, high = metrics.compute_confidence_interval(metrics.bootstrap_miou(class_names, range(24), counts))
        covered_count += low <= 50 <= high
    assert covered_count / 300 > 0.89


def test_few_episodes_give_no_interval_and_previous_reports_are_kept(tiny_export, shapes_dataset, tmp_path, capsys):
    command = "evaluate", f"--model={tiny_export}", f"--data={shapes_dataset}", f"--out={tmp_path}"
    for episode_count in (4, 4, 5):
        assert run_cli(*command, f"--episodes={episode_count}") == 0
    assert "(too few images for an interval)" in capsys.readouterr().out
    reports = {path.name: files.read_json(path) for path in tmp_path.iterdir()}
    assert {name: report["episodes"] for name, report in reports.items()} == {"scores.1.json": 4, "scores.json": 5}
    assert reports["scores.json"]["results"][0]["miou_interval"] is None
