"""Trains the default model: a small head on a frozen DINOv2, without PASCAL VOC's images and 20 classes.

    pcnet train --config=default_model --workdir=runs/default --config.data.root=DATASET_DIRECTORY

docs/model_card.md has the datasets, the time and the scores.
"""

from ml_collections import ConfigDict

from pcnet_jax.recipes import load_recipe

# Maps each dataset to its fraction of the episodes and its number of augmented views per image.
DATASETS = {
    "coco": (0.26, 3),
    "coco_yolo": (0.06, 2),
    "caltech": (0.12, 1),
    "pasted:caltech+coco": (0.15, 1),
    "clothing": (0.09, 2),
    "boards": (0.01, 1),
    "workshop": (0.03, 1),
    "surfaces": (0.01, 1),
    "marks:coco": (0.27, 1),
}


def get_config() -> ConfigDict:
    config = load_recipe("default_model_1")
    with config.unlocked():
        # presence_bias does not enter the loss. It was selected after training, on the datasets from other domains.
        config.model = ConfigDict(
            {"name": "contrast", "options": {"width": 64, "presence_slope": 1.0, "presence_bias": 0.5}}
        )
    config.update(grow_from="default-1")
    config.tiling.update(
        small_object_size=9.0, target_object_size=14.0, thin_object_thickness=1.5, target_object_thickness=3.0
    )
    config.tiling.update(
        refinement_max_thickness=18.0,
        upscale_max_thickness=4.0,
        upscale_factor=1.25,
        refinement_logit_threshold=-1.5,
        close_up_max_objects=3,
    )
    config.adaptation.update(steps=50)
    weights, views = zip(*DATASETS.values(), strict=True)
    config.data.update(path=",".join(DATASETS), weights=weights, views=views)
    config.data.update(min_share=0.001, negative_share=0.35, near_share=0.6)
    config.optimizer.update(learning_rate=2.5e-3)
    config.train.update(steps=4000, accumulate=0, shots=(1, 2, 1, 2, 1, 5))
    config.validation.update(share=0.0)
    return config
