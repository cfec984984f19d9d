import numpy as np

from pcnet_jax.data.dataset import ReadOptions
from pcnet_jax.data.loading import load_dataset, load_support_dataset
from pcnet_jax.diagnosis.support_directories import write_examples
from pcnet_jax.structures.label_maps import IGNORE_INDEX


def write_red_example(output_directory, sample):
    """Writes a support set of one sample, in which its label 1 becomes label 3."""
    return write_examples(output_directory, [(sample, {3: 1})], {3: "red"})


def test_written_masks_are_remapped_and_keep_the_ignore_index(shapes_dataset, tmp_path):
    sample = load_dataset(shapes_dataset).samples[0]
    _, labels = sample.read()
    directory = write_red_example(tmp_path, sample)
    (written_sample,) = load_support_dataset(directory, ReadOptions(mask_values="labels")).samples
    _, written_labels = written_sample.read()
    assert IGNORE_INDEX in labels
    np.testing.assert_array_equal(written_labels, np.where(labels == IGNORE_INDEX, IGNORE_INDEX, 3 * (labels == 1)))


def test_identical_directory_is_reused_and_modified_directory_is_preserved(shapes_dataset, tmp_path):
    sample = load_dataset(shapes_dataset).samples[0]
    directory = write_red_example(tmp_path, sample)
    assert write_red_example(tmp_path, sample) == directory
    (directory / "masks" / "1.png").write_bytes(b"edited")
    assert write_red_example(tmp_path, sample) != directory
    assert (directory / "masks" / "1.png").read_bytes() == b"edited"
