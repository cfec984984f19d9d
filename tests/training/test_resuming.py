"""`pcnet train` on an existing work directory, after the config, the data or the package's defaults have changed."""

import shutil

import numpy as np
import pytest

from pcnet_jax import recipes
from pcnet_jax.storage import files
from pcnet_jax.training import work_directory
from tests.helpers.common import (
    make_shapes_scene,
    read_error_line,
    read_final_params,
    read_metrics,
    run_cli,
    run_train,
    save_image,
    write_shapes_dataset,
)
from tests.helpers.training import read_relocatable_tiny_recipe

UNCACHED_VIEWS = "data.views=3", "feature_cache_gb=0"
FIXED_VIEWS = *UNCACHED_VIEWS, "data.fresh_augmentation=false"


@pytest.fixture
def workdir(trained_workdir, tmp_path):
    """A copy of a finished run of 60 steps."""
    return shutil.copytree(trained_workdir, tmp_path / "run")


def add_sample(data_directory):
    write_shapes_dataset(data_directory, count=17)


def flip_mask(data_directory):
    _, labels = make_shapes_scene(3)
    save_image(data_directory / "masks" / "03.png", np.ascontiguousarray(labels[:, ::-1]))  # The class areas are equal.


def replace_image(data_directory):
    image, _ = make_shapes_scene(5)
    save_image(data_directory / "images" / "03.png", image)


def run_train_with_recipe(recipe_path, workdir, data_directory):
    return run_cli("train", f"--config={recipe_path}", f"--workdir={workdir}", f"--config.data.path={data_directory}")


def remove_stored_data_keys(workdir, *names):
    """Removes keys of the `data` group from run.json, as if a release without them had written it."""
    description = files.read_json(workdir / "run.json")
    for name in names:
        del description["config"]["data"][name]
    removed_keys = {f"data.{name}" for name in names}
    description["origin"]["overridden"] = sorted(set(description["origin"]["overridden"]) - removed_keys)
    files.write_json(workdir / "run.json", description)


def read_data_fingerprints(workdir):
    return files.read_json(workdir / "run.json")["data"]


def test_changed_config_is_refused(workdir, shapes_dataset, capsys):
    assert run_train(shapes_dataset, workdir, "seed=1", "image_size=96", "train.steps=70") == 1
    assert "another image_size, seed; restore image_size=64, seed=0," in read_error_line(capsys)


def test_concurrent_run_is_refused(workdir, shapes_dataset, capsys):
    with work_directory.acquire_lock(work_directory.resolve_path(workdir)):
        assert run_train(shapes_dataset, workdir) == 1
    assert "Another run" in read_error_line(capsys)


@pytest.mark.parametrize("edit_data", [add_sample, flip_mask, replace_image])
@pytest.mark.parametrize("step_count", [60, 70])
def test_changed_data_is_refused(workdir, shapes_dataset, tmp_path, capsys, edit_data, step_count):
    data_directory = shutil.copytree(shapes_dataset, tmp_path / "shapes")
    edit_data(data_directory)
    assert run_train(data_directory, workdir, f"train.steps={step_count}") == 1
    assert "images or labels have changed" in read_error_line(capsys)


def test_moved_data_resumes_and_a_finished_run_trains_nothing(workdir, shapes_dataset, tmp_path, capsys):
    data_directory = shutil.copytree(shapes_dataset, tmp_path / "moved")
    assert run_train(data_directory, workdir) == 0
    assert capsys.readouterr().out == f"Nothing to train: the run in {workdir} has already taken its 60 steps.\n"
    assert run_train(data_directory, workdir, "train.steps=61") == 0
    assert read_metrics(workdir)[-1]["step"] == 61


def test_edited_recipe_is_refused(workdir, shapes_dataset, tmp_path, capsys):
    recipe_path = tmp_path / "recipe.py"
    recipe_path.write_text(read_relocatable_tiny_recipe().replace("learning_rate=0.01", "learning_rate=0.02"))
    assert run_train_with_recipe(recipe_path, workdir, shapes_dataset) == 1
    assert "another optimizer.learning_rate;" in read_error_line(capsys)


@pytest.mark.slow
@pytest.mark.parametrize("recipe_name", ["custom", "pspnet"])
def test_edit_to_a_recipe_in_the_built_in_directory_is_detected(
    shapes_dataset, tmp_path, monkeypatch, capsys, recipe_name
):
    recipe_directory = shutil.copytree(recipes.RECIPE_DIRECTORY, tmp_path / "configs")
    monkeypatch.setattr(recipes, "RECIPE_DIRECTORY", recipe_directory)
    recipe_path = recipe_directory / f"{recipe_name}.py"

    def edit_and_train(step_count, learning_rate):
        edit = f"config.train.steps, config.optimizer.learning_rate = {step_count}, {learning_rate}\n    return config"
        recipe_path.write_text(read_relocatable_tiny_recipe().replace("return config", edit))
        return run_train_with_recipe(recipe_path, tmp_path / "run", shapes_dataset)

    assert [edit_and_train(2, 0.01), edit_and_train(3, 0.01), edit_and_train(3, 0.02)] == [0, 0, 1]
    assert read_metrics(tmp_path / "run")[-1]["step"] == 3
    assert "another optimizer.learning_rate" in read_error_line(capsys)


@pytest.mark.slow
def test_run_keeps_its_config_when_the_defaults_change(
    workdir, shapes_dataset, tmp_path, capsys, simulate_later_release
):
    reference_workdir = shutil.copytree(workdir, tmp_path / "reference")
    assert run_train(shapes_dataset, reference_workdir, "train.steps=62") == 0
    simulate_later_release()
    for step_count in (61, 62):
        assert run_train(shapes_dataset, workdir, f"train.steps={step_count}") == 0
    np.testing.assert_array_equal(read_final_params(workdir), read_final_params(reference_workdir))
    assert files.read_json(workdir / "run.json")["config"]["tiling"]["overlap_ratio"] == 0.18
    assert run_train(shapes_dataset, workdir, "train.steps=63", "seed=5") == 1
    assert "another seed;" in read_error_line(capsys)


@pytest.mark.slow
def test_run_keeps_its_split_version(shapes_dataset, tmp_path):
    data_directory = shutil.copytree(shapes_dataset, tmp_path / "shapes")
    for index in range(8):
        for directory in (data_directory / "images", data_directory / "masks"):
            (directory / f"{index + 8:02}.png").rename(directory / f"{index:02}_flip.png")
    old_workdir, new_workdir = tmp_path / "old", tmp_path / "new"
    assert run_train(data_directory, old_workdir, "data.images=train", "data.split_version=1", "train.steps=2") == 0
    stored_fingerprints = read_data_fingerprints(old_workdir)
    remove_stored_data_keys(old_workdir, "split_version", "unannotated")
    assert run_train(data_directory, old_workdir, "data.images=train", "train.steps=3") == 0
    assert run_train(data_directory, new_workdir, "data.images=train", "train.steps=1") == 0
    assert read_data_fingerprints(old_workdir) == stored_fingerprints != read_data_fingerprints(new_workdir)


@pytest.mark.slow
def test_run_that_started_with_fixed_views_keeps_them(shapes_dataset, tmp_path):
    reference_workdir, resumed_workdir = tmp_path / "reference", tmp_path / "resumed"
    assert run_train(shapes_dataset, reference_workdir, *FIXED_VIEWS, "train.steps=4") == 0
    assert run_train(shapes_dataset, resumed_workdir, *FIXED_VIEWS, "train.steps=2") == 0
    remove_stored_data_keys(resumed_workdir, "fresh_augmentation")
    assert run_train(shapes_dataset, resumed_workdir, *UNCACHED_VIEWS, "train.steps=4") == 0
    np.testing.assert_array_equal(read_final_params(resumed_workdir), read_final_params(reference_workdir))


@pytest.mark.slow
def test_run_that_started_with_fresh_views_ignores_a_new_feature_cache(shapes_dataset, tmp_path):
    reference_workdir, resumed_workdir = tmp_path / "reference", tmp_path / "resumed"
    assert run_train(shapes_dataset, reference_workdir, *UNCACHED_VIEWS, "train.steps=4") == 0
    assert run_train(shapes_dataset, resumed_workdir, *UNCACHED_VIEWS, "train.steps=2") == 0
    assert run_train(shapes_dataset, resumed_workdir, "data.views=3", "feature_cache_gb=1", "train.steps=4") == 0
    np.testing.assert_array_equal(read_final_params(resumed_workdir), read_final_params(reference_workdir))
