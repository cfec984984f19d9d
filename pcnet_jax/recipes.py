"""Loads recipes: Python files whose `get_config()` edits the base config."""

import ast
import dataclasses
import difflib
import runpy
import typing
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from pcnet_jax.config import RunConfig, get_key_types
from pcnet_jax.errors import PcnetError
from pcnet_jax.migrations.configs import RENAMED_TILING_KEYS, migrate_key
from pcnet_jax.storage import files, fingerprints

_PACKAGE = Path(__file__).parent
# A wheel holds the checkout's configs/ inside the package.
RECIPE_DIRECTORY = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def base_config() -> ConfigDict:
    """Returns the defaults of `RunConfig`, from which every recipe starts."""
    return ConfigDict(dataclasses.asdict(RunConfig()))


def _find_recipe(recipe: str) -> Path:
    path = Path(recipe)
    if path.is_file():
        return path
    built_in_path = RECIPE_DIRECTORY / f"{path.stem}.py"
    if path.parent in (Path(), Path("configs")) and built_in_path.is_file():
        return built_in_path
    names = ", ".join(sorted(file.stem for file in RECIPE_DIRECTORY.glob("*.py")))
    raise PcnetError(f"There is no recipe {recipe}; pass a file, or one of {names}.")


def identify_recipe(recipe: str) -> str:
    """Returns the name of an unmodified built-in recipe, or the content hash of any other recipe file."""
    path = _find_recipe(recipe)
    is_unmodified = read_built_in_hashes().get(path.stem) == hash_recipe(path)
    is_built_in = is_unmodified and path.resolve().parent == RECIPE_DIRECTORY.resolve()
    return path.stem if is_built_in else f"file {fingerprints.hash_file(path)}"


def hash_recipe(path: Path) -> str:
    """Returns a hash of a recipe's text that ignores its line endings."""
    return fingerprints.hash_bytes(b"\n".join(path.read_bytes().splitlines()))


def read_built_in_hashes() -> dict[str, str]:
    """Returns `hash_recipe` of each released recipe, to distinguish it from users' files and edits in `configs/`."""
    return files.read_json(_PACKAGE / "built_in_recipes.json")


def load_recipe(recipe: str, overrides: Mapping[str, str] | None = None) -> ConfigDict:
    """Runs a recipe, which is a Python program, and returns its locked config.

    Args:
        recipe: a file, or the name of a built-in recipe.
        overrides: command-line values by dotted key, which are parsed as the key's type.
    """
    path, overrides = _find_recipe(recipe), overrides or {}
    get_config = runpy.run_path(str(path)).get("get_config") if path.suffix == ".py" else None
    if get_config is None:
        raise PcnetError(f"{path} is not a recipe, which is a Python file that defines get_config().")
    config = _run_recipe(path, get_config).lock()
    known_keys = get_key_types()
    for key in _list_keys(config):
        # The keys inside a dictionary, such as `model.options`, are checked where they are used.
        if key not in known_keys and not any(key.startswith(f"{known_key}.") for known_key in known_keys):
            raise PcnetError(f"{path} sets {key}, which does not exist. {_suggest_key(key, known_keys)}")

    recipe_image_size = config.image_size
    for key, text in overrides.items():
        _apply_override(config, key, text)
    if config.inference_size and "image_size" in overrides and "inference_size" not in overrides:
        config.inference_size = round(config.inference_size * config.image_size / recipe_image_size)
    return config


def _run_recipe(path: Path, get_config: Callable[[], ConfigDict]) -> ConfigDict:
    """Calls `get_config`, and explains the error that a locked config raises for a renamed `tiling` key."""
    try:
        return get_config()
    except (AttributeError, KeyError) as error:
        for old_name, new_name in RENAMED_TILING_KEYS.items():
            if f'Key "{old_name}" does not exist' in str(error):
                raise PcnetError(f"{path} sets tiling.{old_name}. It was renamed to tiling.{new_name}.") from error
        raise


def _apply_override(config: ConfigDict, key: str, text: str) -> None:
    try:
        current_value = config[key]
    except (KeyError, IndexError, TypeError) as error:
        raise PcnetError(f"The recipe has no key {key}. {_suggest_key(key, _list_keys(config))}") from error
    try:
        config.update_from_flattened_dict({key: _parse_override(key, text, current_value)})
    except (ValueError, KeyError, TypeError, SyntaxError) as error:
        raise PcnetError(f"--config.{key} needs a value like {current_value!r}, not {text!r}.") from error


def _parse_override(key: str, text: str, current_value: Any) -> Any:
    """Parses `text` as the type of `current_value`.

    The flags of ml_collections are not used, because they refuse lists of names such as `dining table,cat`.
    """
    if isinstance(current_value, str):
        return text
    if isinstance(current_value, bool):
        return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
    if not isinstance(current_value, tuple):
        return type(current_value)(text)
    if text.startswith(("(", "[")):
        items = ast.literal_eval(text)
    else:
        items = [item.strip() for item in text.split(",") if item.strip()]
    declared_item_type = typing.get_args(get_key_types().get(key, tuple[str, ...]))[0]
    item_type = type(current_value[0]) if current_value else declared_item_type
    return tuple(map(item_type, items if isinstance(items, list | tuple) else [items]))


def _suggest_key(key: str, known_keys: Collection[str]) -> str:
    """Returns a sentence that names the key which `key` most likely stands for."""
    if (new_key := migrate_key(key)) != key:
        return f"It was renamed to {new_key}."
    name = key.rpartition(".")[2]
    same_name = [known_key for known_key in known_keys if known_key.rpartition(".")[2] == name]
    (nearest_key,) = difflib.get_close_matches(key, same_name or known_keys, n=1, cutoff=0)
    return f"Did you mean {nearest_key}?"


def _list_keys(config: ConfigDict, prefix: str = "") -> list[str]:
    """Returns the dotted key of every value in `config`."""
    keys: list[str] = []
    for name, value in config.items():
        keys += _list_keys(value, f"{prefix}{name}.") if isinstance(value, ConfigDict) else [prefix + name]
    return keys
