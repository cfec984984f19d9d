"""Trains `default-1`, from which `default_model` is warm-started.

    pcnet train --config=default_model_1 --workdir=runs/first --config.data.root=DATASET_DIRECTORY

It is a small head on a frozen DINOv2, trained without PASCAL VOC's images and 20 classes.
"""

from ml_collections import ConfigDict

from pcnet_jax.data.class_names import VOC
from pcnet_jax.recipes import base_config

# These classes are excluded from training and validation, so that they can measure accuracy on small objects.
SMALL_CLOTHING = ("belt", "bracelet", "glasses", "hat", "necklace", "sandals", "socks", "sunglasses")

# Maps each dataset to its fraction of the episodes and its number of augmented views per image.
DATASETS = {
    "coco": (0.29, 3),
    "coco_yolo": (0.07, 2),
    "caltech": (0.16, 1),
    "pasted:caltech+coco": (0.2, 1),
    "clothing": (0.12, 2),
    "boards": (0.02, 1),
    "workshop": (0.09, 1),
    "surfaces": (0.05, 1),
}


def get_config() -> ConfigDict:
    config = base_config()
    # The biases were selected after training, on COCO's other classes.
    options = {"width": 64, "pixel_bias": 0.75, "presence_bias": -0.5}
    config.model = ConfigDict({"name": "similarity", "options": options})
    config.lock()
    # The head works at any resolution, and a step at 336 px takes half as long as one at 448 px.
    config.update(image_size=336, inference_size=448, zoom=True, feature_cache_gb=25.0)
    config.backbone.name = "dinov2_small_registers"
    weights, views = zip(*DATASETS.values(), strict=True)
    config.data.update(path=",".join(DATASETS), weights=weights, views=views, class_lists=("coco_yolo=coco",))
    config.data.update(leave_out=VOC + SMALL_CLOTHING, min_share=0.002, absent_share=0.25, left_out_pixels="background")
    config.optimizer.update(
        name="muon", learning_rate=4e-3, weight_decay=0.05, schedule="cosine", warmup_steps=50, clip_norm=1.0
    )
    config.train.update(steps=3000, batch_size=8, accumulate=4, shots=(1, 1, 2, 1, 1, 1, 5), checkpoint_every=250)
    config.validation.update(every=3000, episodes=150)
    config.data.update(unannotated="negative", split_version=1)
    return config
