import shutil

from pcnet_jax.data import class_names, folds
from pcnet_jax.data.dataset import Dataset
from pcnet_jax.data.loading import load_dataset
from tests.helpers.duplicated_dataset import write_dataset_with_copies


def test_auto_folds_match_pascal5i_and_coco20i():
    def get_fold_classes(names, fold):
        classes = dict(enumerate(names, start=1))
        dataset = Dataset(name="", format_name="", mask_description="", classes=classes, samples=[])
        return [classes[label] for label in folds.get_fold_labels(dataset, "auto", fold)]

    assert get_fold_classes(class_names.VOC, 1) == ["bus", "car", "cat", "chair", "cow"]
    assert get_fold_classes(class_names.COCO, 0)[:4] == ["person", "airplane", "boat", "parking meter"]


def test_identical_and_augmented_copies_stay_in_one_split(shapes_dataset, tmp_path):
    directory = write_dataset_with_copies(shapes_dataset, tmp_path / "data")
    for subdirectory in ("images", "masks"):
        for index in range(16):
            augmented_path = directory / subdirectory / f"{index:02}_aug1.png"
            shutil.copy(shapes_dataset / subdirectory / f"{index:02}.png", augmented_path)
            with augmented_path.open("ab") as file:
                file.write(b"other bytes")
    dataset = load_dataset(directory)
    train_ids, test_ids = (
        {sample.name[:2] for sample in folds.select_split(dataset, split).samples} for split in ("train", "test")
    )
    assert train_ids and test_ids
    assert not train_ids & test_ids
    assert len(train_ids | test_ids) == 16
