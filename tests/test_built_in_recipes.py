import pytest

from pcnet_jax import recipes


def test_built_in_recipe_hashes_are_current():
    """After a change to configs/, write `current_hashes` to pcnet_jax/built_in_recipes.json."""
    current_hashes = {path.stem: recipes.hash_recipe(path) for path in recipes.RECIPE_DIRECTORY.glob("*.py")}
    assert recipes.read_built_in_hashes() == current_hashes


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [({}, 288), ({"image_size": "64"}, 96), ({"image_size": "64", "inference_size": "128"}, 128)],
)
def test_inference_size_scales_with_image_size(overrides, expected):
    assert recipes.load_recipe("pcnet_cpu", overrides).inference_size == expected
