import dataclasses
import os
from pathlib import Path

import jax
import pytest

from pcnet_jax import recipes
from pcnet_jax.inference import exports
from pcnet_jax.models import registry
from pcnet_jax.models.backbones import features
from pcnet_jax.runtime import devices
from tests.helpers import common


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory, worker_id):
    """Isolates the cache. Compilation dominates the tests, so they share programs and disable most optimizations."""
    base_directory = tmp_path_factory.getbasetemp()
    cache_directory = (base_directory if worker_id == "master" else base_directory.parent) / "cache"
    os.environ["PCNET_CACHE"] = str(cache_directory)
    settings = {
        "jax_compilation_cache_dir": os.environ.get("JAX_COMPILATION_CACHE_DIR", str(cache_directory / "compiled")),
        "jax_persistent_cache_min_compile_time_secs": 0.05,
        "jax_disable_most_optimizations": True,
    }
    for name, value in settings.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)  # for the processes that tests start


@pytest.fixture(scope="module")
def xla_optimizations():
    """Enables XLA's optimizations, for full-size models whose execution takes longer than their compilation."""
    previous = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", previous)


@pytest.fixture
def full_precision():
    """Selects exact matrix products for JAX references, and for layers called outside of a complete network."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(scope="session")
def real_data_directory():
    if not os.environ.get("PCNET_DATA"):
        pytest.skip("set PCNET_DATA to the directory of the public datasets (docs/results.md)")
    return Path(os.environ["PCNET_DATA"])


@pytest.fixture(scope="session")
def shapes_dataset(tmp_path_factory):
    return common.write_shapes_dataset(tmp_path_factory.mktemp("data") / "shapes")


@pytest.fixture(scope="session")
def trained_workdir(tmp_path_factory, shapes_dataset):
    """Returns the work directory of a tiny PCNet that was trained on `shapes`."""
    work_directory = tmp_path_factory.mktemp("run")
    assert common.run_train(shapes_dataset, work_directory) == 0
    return work_directory


@pytest.fixture(scope="session")
def tiny_export(tmp_path_factory, trained_workdir):
    export_directory = tmp_path_factory.mktemp("export") / "model"
    assert (
        common.run_cli("export", f"--workdir={trained_workdir}", "--checkpoint=latest", f"--out={export_directory}")
        == 0
    )
    return export_directory


@pytest.fixture(scope="session")
def tiny_segmenter(tiny_export):
    from pcnet_jax import Segmenter

    return Segmenter.load(tiny_export)


@pytest.fixture
def open_workspace(tmp_path, tiny_segmenter):
    """Returns a function that restarts the app on six images, without SAM and with synchronous background tasks."""
    from tests.helpers.workspaces import create_workspace

    common.write_shapes_dataset(tmp_path / "set", 6)
    workspaces = []

    def restart_workspace():
        for workspace in workspaces:
            workspace.store.close()
        workspaces.append(create_workspace(tmp_path / "set" / "images", tmp_path / "labels", tiny_segmenter))
        workspaces[-1].scheduler.run_in_background = lambda task: task()
        return workspaces[-1]

    return restart_workspace


@pytest.fixture
def backbone_inputs(tmp_path, monkeypatch):
    """Starts with an empty cache, and returns a list that records each input of the backbone."""
    backbone_inputs, extract = [], features.extract_features

    def record_and_extract(architecture, params, pixels):
        backbone_inputs.append(pixels.tobytes())
        return extract(architecture, params, pixels)

    monkeypatch.setattr(features, "extract_features", record_and_extract)
    monkeypatch.setenv("PCNET_CACHE", str(tmp_path / "cache"))
    return backbone_inputs


@pytest.fixture
def simulate_later_release(monkeypatch, tmp_path):
    """Returns a function that simulates a later release, with other config defaults and another default model."""

    def upgrade():
        default_export, original_base_config = exports.read_export("default-1"), recipes.base_config

        def base_config():
            config = original_base_config()
            config.update(
                seed=7,
                threshold=0.4,
                tiling={"overlap_ratio": 0.3, "small_object_size": 300.0},
                optimizer={"momentum": 0.5},
            )
            return config

        class LaterNet(registry.MODELS["similarity"]):
            match_temperature: float = 0.2
            ridge: float = 1.0

        head = jax.tree.map(lambda x: x / 2, default_export.params)
        config = default_export.config | {"model": {"name": "similarity", "options": {"width": 64, "pixel_bias": 0.0}}}
        exports.write_export(dataclasses.replace(default_export, params=head, config=config), tmp_path / "default-9")
        monkeypatch.setattr(exports, "_SHIPPED_DIRECTORY", tmp_path)
        monkeypatch.setattr(exports, "SHIPPED_MODEL_NAMES", ("default-9",))
        monkeypatch.setattr(recipes, "base_config", base_config)
        monkeypatch.setitem(registry.MODELS, "similarity", LaterNet)

    return upgrade


@pytest.fixture(params=["cpu", "default"])
def platform_path(request, monkeypatch):
    """Forces `platform_dependent` to take the CPU branch or the accelerator branch, on any device."""
    monkeypatch.setattr("jax.lax.platform_dependent", lambda *arguments, **paths: paths[request.param](*arguments))


@pytest.fixture
def accelerator_activations(monkeypatch):
    """Keeps bfloat16 between layers, as on accelerators. That is decided at trace time, so caches are cleared."""
    monkeypatch.setattr(devices, "is_accelerator", lambda: True)
    jax.clear_caches()
    yield
    jax.clear_caches()
