"""Random overlapping instances, for round-trip tests."""

import numpy as np
from scipy import ndimage

from pcnet_jax import Instance
from pcnet_jax.structures.boxes import Box

CLASSES = {1: "cell", 2: "größer", 3: "零件"}


def generate_instances(seed):
    """Returns instances with holes, single pixels and several parts, of which some are equal or fully covered."""
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(2, 40, 2).tolist())
    masks = [np.ones(shape, bool)] * (seed % 2)
    for _ in range(rng.integers(2, 9)):
        field = ndimage.gaussian_filter(rng.normal(size=shape), rng.integers(0, 4))
        masks.append(field >= np.quantile(field, rng.choice([0.2, 0.6, 0.9, 1.0])))
    masks.append(masks[-1])
    instances = []
    for instance_id, index in enumerate(rng.permutation(len(masks)), start=1):
        label, score = int(rng.integers(1, 4)), round(float(rng.random()), 4)
        uncropped = Instance(Box(0, 0, *shape), masks[index], shape, label, CLASSES[label], score, instance_id)
        instances.append(uncropped.replace_mask(masks[index]))
    return instances, shape


def describe_instances(instances):
    return {instance.id: (instance.name, instance.mask.tolist()) for instance in instances}
