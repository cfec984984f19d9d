"""Stored configs keep their values under the current key names."""

import json
import re

from pcnet_jax.migrations.configs import migrate_config
from tests.helpers.common import ROOT


def test_renamed_tiling_keys_keep_their_values():
    config = json.loads((ROOT / "pcnet_jax/shipped/default-2/model.json").read_text())["config"]
    changelog = (ROOT / "CHANGELOG.md").read_text("utf-8")
    new_name_by_old = dict(re.findall(r"^\| `(\w+)` \| `(\w+)` \|$", changelog, re.MULTILINE))
    assert len(new_name_by_old) == 18
    config["tiling"] = {key: index for index, key in enumerate(config["tiling"])}
    expected = {new_name_by_old.get(key, key): index for key, index in config["tiling"].items()}
    assert migrate_config(config)["tiling"] == expected
