"""Config validation, overrides, and the errors for unknown keys."""

import pytest

from pcnet_jax import PcnetError
from pcnet_jax.config import AdaptationConfig, TilingConfig
from pcnet_jax.recipes import load_recipe


@pytest.mark.parametrize(
    ("key", "suggestion"),
    [
        ("train.step", "Did you mean train.steps?"),
        ("learning_rate", "Did you mean optimizer.learning_rate?"),
        ("data.batch_size", "Did you mean train.batch_size?"),
        ("model.options.temprature", "Did you mean model.options.temperature?"),
        ("tiling.finer", "It was renamed to tiling.upscale_max_thickness."),
    ],
)
def test_unknown_override_suggests_one_key(key, suggestion):
    with pytest.raises(PcnetError) as error:
        load_recipe("pcnet_cpu", {key: "1"})
    assert str(error.value) == f"The recipe has no key {key}. {suggestion}"


@pytest.mark.parametrize("lock", ["", ".lock()"])
@pytest.mark.parametrize("statement", ["config.tiling.small = 3.0", "config.tiling.update(small=3.0)"])
def test_recipe_with_a_renamed_key_is_refused_with_the_new_name(statement, lock, tmp_path):
    path = tmp_path / "recipe.py"
    body = f"    config = base_config(){lock}\n    {statement}\n    return config\n"
    path.write_text(f"from pcnet_jax.recipes import base_config\ndef get_config():\n{body}")
    with pytest.raises(PcnetError, match=r"It was renamed to tiling\.small_object_size"):
        load_recipe(str(path))


def test_empty_list_overrides_have_the_declared_item_type():
    config = load_recipe("pcnet_cpu", {"data.weights": "1,2", "data.bands": "3", "data.leave_out": "dining table,7"})
    assert repr((config.data.weights, config.data.bands)) == "((1.0, 2.0), (3,))"
    assert config.data.leave_out == ("dining table", "7")


@pytest.mark.parametrize(
    ("config_class", "fields", "message"),
    [
        (TilingConfig, {"max_tiles": 0}, "tiling.max_tiles must be >= 1, got 0."),
        (TilingConfig, {"upscale_factor": float("nan")}, "tiling.upscale_factor must be >= 1, got nan."),
        (
            TilingConfig,
            {"overlap_ratio": 0.05},
            "tiling.overlap_ratio must be < 1 and >= 2 × tiling.border_ratio (0.04), got 0.05.",
        ),
        (AdaptationConfig, {"learning_rate": 0.0}, "adaptation.learning_rate must be > 0, got 0.0."),
    ],
)
def test_invalid_value_error_names_the_key_and_value(config_class, fields, message):
    with pytest.raises(PcnetError) as error:
        config_class(**fields)
    assert str(error.value) == message
