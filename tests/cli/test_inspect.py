"""`pcnet inspect`: its report, and its errors for malformed files."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.helpers.annotation_files import RECTANGLE_WRITERS, make_rectangle_mask, write_mask_rectangles
from tests.helpers.common import read_error_line, run_cli, save_image


def test_inspect_reports_counts_duplicates_and_problems(tmp_path, capsys):
    write_mask_rectangles(tmp_path)
    (tmp_path / "images" / "c.jpg").write_bytes((tmp_path / "images" / "b.JPG").read_bytes())
    (tmp_path / "images" / "d.jpg").write_bytes(b"broken")
    for stem in "cde":
        save_image(tmp_path / "masks" / f"{stem}.png", make_rectangle_mask("b").astype(np.uint8) * 2)
    assert run_cli("inspect", tmp_path, f"--out={tmp_path / 'out'}") == 1
    output = " ".join(capsys.readouterr().out.split())
    for expected in ("two directories", "2 3 18.75% dog", "b = c", "d.jpg is not a whole", "e.png has no image"):
        assert expected in output
    assert (tmp_path / "out" / "sheet.jpg").exists()


@pytest.mark.parametrize(
    ("layout", "file", "content", "message"),
    [
        ("Roboflow", "_annotations.coco.json", b'{"annotations": [', "_annotations.coco.json is not valid JSON"),
        ("Roboflow", "_annotations.coco.json", b'{"annotations": [{}]}', "not valid COCO JSON"),
        ("LabelMe", "b.json", b'{"shapes": [{"label": "x", "points": 3}]}', "b.json is not valid LabelMe"),
        ("Roboflow", "_annotations.coco.json", b'{"annotations": [{"category_id": Infinity}]}', "not valid COCO JSON"),
        ("LabelMe", "b.json", b'{"shapes": [{"label": null}]}', "a class has no name"),
        ("YOLO", "labels/train/b.txt", b"0 0.5 0.5", "b.txt, line 1: expected a class index"),
        ("YOLO", "labels/train/b.txt", b"0 0,5 0,5 0,2 0,2 0,1 0,9", "b.txt, line 1"),
        ("CVAT", "labelmap.txt", b"cat:250,50,83::", "b.png has the colour 9,9,9"),
        ("two directories", "classes.txt", b"sky\ncat\ndog", "label 0 or label 1"),
        ("two directories", "classes.txt", "background\ncafé".encode("cp1252"), "classes.txt is not UTF-8"),
        ("two directories", "images/b.png", b"", "have the same sample name"),
    ],
)
def test_malformed_files_give_one_line_errors(tmp_path, capsys, layout, file, content, message):
    RECTANGLE_WRITERS[layout](tmp_path)
    (tmp_path / file).write_bytes(content)
    assert run_cli("inspect", tmp_path, f"--out={tmp_path / 'out'}") == 1
    assert message in read_error_line(capsys)


@pytest.mark.slow
def test_class_names_are_escaped_for_a_console_that_cannot_encode_them(tmp_path):
    write_mask_rectangles(tmp_path)
    (tmp_path / "classes.txt").write_text("background\n螺栓\ndog", encoding="utf-8")
    command = [sys.executable, "main.py", "inspect", tmp_path, f"--out={tmp_path}/out"]
    process = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True, check=True)
    assert rb"\u87ba\u6813" in process.stdout
