"""pcnet_cpu on five public datasets, without PASCAL VOC's 20 classes.

    pcnet train --config=pcnet_cpu_public --workdir=runs/pcnet --config.data.root=DATASET_DIRECTORY

docs/results.md has the datasets, the time and the scores.
"""

from ml_collections import ConfigDict

from pcnet_jax.data.class_names import VOC
from pcnet_jax.recipes import load_recipe


def get_config() -> ConfigDict:
    config = load_recipe("pcnet_cpu")
    config.data.update(path="coco,coco_yolo,caltech,clothing,boards", weights=(0.4, 0.08, 0.3, 0.18, 0.04))
    config.data.update(class_lists=("coco_yolo=coco",), leave_out=VOC, min_share=0.02, views=(16, 16, 4, 4, 2))
    config.data.absent_share = 0.03
    # Standardized cues raise mIoU if every query contains the class, but hide the absence of a class.
    config.model.options.standardise_cues = True
    config.feature_cache_gb = 0.0  # With this many views, cache hits would be rare.
    config.train.steps = 2800
    config.validation.every = 700
    return config
