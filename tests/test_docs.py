"""Runs the README's commands and the manual's examples on small synthetic images, and checks the config reference."""

import ast
import json
import re
import shlex
import shutil

import pytest

from pcnet_jax.config import get_key_types
from pcnet_jax.recipes import base_config
from tests.helpers.common import (
    ROOT,
    compute_iou,
    load_image,
    make_shapes_scene,
    run_cli,
    save_image,
    write_shapes_dataset,
)

SHORT_RUN_FLAGS = {
    "train": [
        f"--config.{key}" for key in "train.steps=1 image_size=32 inference_size=0 validation.episodes=1".split()
    ],
    "evaluate": ["--episodes=2"],
    "diagnose": ["--episodes=2"],
}


def read_code_blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
def test_readme_commands_run(shapes_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("DATA", "TEST_DATA"):
        shutil.copytree(shapes_dataset, name)
    write_shapes_dataset(tmp_path / "examples", count=1)
    image, truth = make_shapes_scene(12)
    save_image(tmp_path / "images" / "1.jpg", image, quality=95)
    save_image(tmp_path / "images" / "2.jpg", make_shapes_scene(4)[0], quality=95)
    for language, text in read_code_blocks("README.md"):
        if language == "python":
            exec(text, names := {})
            assert compute_iou(names["mask"] == 1, truth == 1) > 0.7
            assert (names["mask"] == load_image(tmp_path / "results" / "masks" / "1.png")).all()
        for command in re.findall(r"(?:pcnet|python main\.py) (\w+ .*)", "" if language else text):
            arguments = shlex.split(command)
            arguments = ["demo"] if arguments[0] == "label" else arguments  # tests/app covers `label`.
            for file in (tmp_path / "results").glob("labelme/*.json") if "results/labelme" in command else ():
                file.write_text(json.dumps(json.loads(file.read_text()) | {"flags": {"reviewed": True}}))
            assert run_cli(*arguments, *SHORT_RUN_FLAGS.get(arguments[0], ())) == 0
    assert "red" in " ".join(json.loads((tmp_path / "my_model" / "model.json").read_text())["trained_classes"]).split()
    assert (tmp_path / "pcnet-demo" / "demo.jpg").exists()
    results = json.loads((tmp_path / "scores" / "scores.json").read_text())["results"]
    assert [result["shots"] for result in results] == [1, 5]
    assert json.loads((tmp_path / "diagnosis" / "diagnosis.json").read_text())["cases"] == 2


def test_api_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example, labels), (image, truth) = make_shapes_scene(0), make_shapes_scene(12)
    (_, text), *_ = read_code_blocks("docs/api.md")
    exec(text, names := {"images": [example], "masks": [labels == 1], "image": image, "frames": iter([image])})
    assert compute_iou(names["result"].mask == 1, truth == 1) > 0.7
    assert names["areas"] == [names["result"].mask.sum()]


def test_config_reference_has_the_default_of_every_key():
    rows = re.findall(
        r"^\| `([\w.]+)` \| [\w ]+ \| (.+?) \|", (ROOT / "docs/config.md").read_text("utf-8"), re.MULTILINE
    )
    assert sorted(key for key, _ in rows) == sorted(get_key_types())
    config = base_config()
    for key, default in rows:
        if get_key_types()[key].__name__ != "dict":
            assert ast.literal_eval(default.strip("`")) == config[key], key


def test_links_between_pages_resolve():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name} links to {path}#{anchor}"
