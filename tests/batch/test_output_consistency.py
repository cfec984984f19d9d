"""The output formats of `pcnet segment` agree with each other."""

import json

import numpy as np
import yaml

from pcnet_jax.data.loading import load_dataset
from tests.helpers.common import load_image, make_shapes_scene, read_error_line, run_cli, save_image
from tests.helpers.results import assert_outputs_consistent, read_csv_rows


def test_all_output_formats_contain_same_instances(tmp_path, tiny_export, shapes_dataset, capsys):
    names = ["a", "sub/b #1", "c", "d", "e"]
    for index, name in enumerate(names):
        save_image(tmp_path / "images" / f"{name}.{'jpg' if index else 'png'}", make_shapes_scene(20 + index)[0])
    (tmp_path / "images" / "raw.cr2").write_bytes(b"")
    output_directory = tmp_path / "out"
    command = (
        "segment",
        f"--model={tiny_export}",
        f"--support={shapes_dataset}",
        f"--out={output_directory}",
        tmp_path / "images",
    )
    assert run_cli(*command, "--pixel_size=0,5mm") == 1
    assert "like 0.05mm" in read_error_line(capsys)
    for format_flags in (["--format=coco,labelme,yolo"], []):
        assert run_cli(*command, "--pixel_size=0.5mm", *format_flags) == 0
        assert "1 files (raw.cr2)" in capsys.readouterr().err
        assert_outputs_consistent(output_directory)
        object_rows = read_csv_rows(output_directory, "objects.csv")
        assert len(json.loads((output_directory / "coco.json").read_text())["annotations"]) == len(object_rows) >= 5
        assert [float(row["area_mm2"]) for row in object_rows] == [int(row["area"]) / 4 for row in object_rows]

    yolo_directory = output_directory / "yolo"
    description = yaml.safe_load((yolo_directory / "data.yaml").read_text())
    training, validation = ((yolo_directory / description[key]).read_text().splitlines() for key in ("train", "val"))
    assert (len(training), len(validation)) == (4, 1)
    assert (yolo_directory / "images" / "c.jpg").read_bytes() == (tmp_path / "images" / "c.jpg").read_bytes()
    for name in names:
        image_rows = [row for row in object_rows if row["image"].startswith(f"{name}.")]
        label_lines = (yolo_directory / "labels" / f"{name}.txt").read_text().splitlines()
        for row, line in zip(image_rows, label_lines, strict=True):
            points = (np.float32(line.split()[1:]).reshape(-1, 2) * (80, 60)).astype(int)
            assert description["names"][int(line.split()[0])] == row["class"]
            assert [*points.min(axis=0), *points.max(axis=0) + 1] == [int(row[key]) for key in ("x0", "y0", "x1", "y1")]
    assert len(load_dataset(yolo_directory / "data.yaml").samples) == 5
    assert load_image(output_directory / "overlays" / "a.jpg").shape == (60, 80, 3)
