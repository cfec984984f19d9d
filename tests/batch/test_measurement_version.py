"""Results with measurements of an older version are updated."""

import shutil

from pcnet_jax.batch.executor.batch_job import BatchJob
from pcnet_jax.storage import files
from pcnet_jax.storage.journal import OutputDirectory
from tests.helpers.results import read_csv_rows


def test_outdated_measurements_are_replaced_without_a_new_prediction(tmp_path, tiny_segmenter, shapes_dataset):
    shutil.copytree(shapes_dataset / "images", tmp_path / "images", ignore=shutil.ignore_patterns("*[1-9].png"))
    job = BatchJob(tiny_segmenter, tiny_segmenter.encode(shapes_dataset), tmp_path / "results")
    job.run([tmp_path / "images"])
    expected, name = read_csv_rows(tmp_path / "results", "objects.csv"), ".pcnet-objects/00.json"
    document = files.read_json(tmp_path / "results" / name)
    del document["measurement_version"]
    document["objects"][0] |= {"length": 394, "width": 15}
    OutputDirectory(tmp_path / "results").write_files({name: files.encode_json(document)})
    assert job.run([tmp_path / "images"]).segmented_count == 0
    assert read_csv_rows(tmp_path / "results", "objects.csv") == expected
