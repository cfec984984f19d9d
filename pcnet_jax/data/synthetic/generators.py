"""The synthetic datasets by name. Each is rendered once, into the cache, as a directory of images and masks."""

import functools
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from pcnet_jax.data.dataset import Dataset
from pcnet_jax.data.synthetic import cabin, surfaces, texture_targets
from pcnet_jax.data.synthetic.canvas import SyntheticScene
from pcnet_jax.data.synthetic.copy_paste import generate_copy_paste_scene
from pcnet_jax.data.synthetic.materials import MaterialSampler
from pcnet_jax.runtime.prefetch import parallel_map
from pcnet_jax.storage import files
from pcnet_jax.storage.fingerprints import compute_fingerprint

_log = logging.getLogger(__name__)

# Increment it when a change in this package alters any generated pixel, label, class name or file.
_SCENE_VERSION = 1


class SceneGenerator(NamedTuple):
    """The definition of a synthetic dataset.

    Attributes:
        generate_scene: a deterministic function of the scene's index.
        scene_count: the size of the dataset.
        classes: the class name of each label.
        input_fingerprint: identifies the source datasets or arguments, if there are any.
    """

    generate_scene: Callable[[int], SyntheticScene]
    scene_count: int
    classes: Mapping[int, str]
    input_fingerprint: str = ""


BUILT_IN_GENERATORS = {
    "cabin": SceneGenerator(cabin.generate_cabin_scene, 216, cabin.get_class_names(cabin.CABIN_DESIGNS)),
    "workshop": SceneGenerator(cabin.generate_workshop_scene, 468, cabin.get_class_names(cabin.WORKSHOP_DESIGNS)),
    "surfaces": SceneGenerator(surfaces.generate_surface_scene, 300, surfaces.CLASS_NAMES),
}


def create_copy_paste_generator(objects: Dataset, backgrounds: Dataset) -> SceneGenerator:
    """Returns the generator of `pasted:` datasets, which pastes the classes of `objects` on `backgrounds`."""
    return SceneGenerator(
        generate_scene=functools.partial(generate_copy_paste_scene, objects, backgrounds),
        scene_count=8 * len(objects.classes),
        classes=objects.classes,
        input_fingerprint=objects.compute_fingerprint() + backgrounds.compute_fingerprint(),
    )


def create_texture_target_generator(textures: Dataset) -> SceneGenerator:
    """Returns the generator of `marks:` datasets, which draws procedural targets on the images of `textures`."""
    return SceneGenerator(
        generate_scene=functools.partial(texture_targets.generate_texture_scene, MaterialSampler(textures)),
        scene_count=6 * len(texture_targets.CLASS_NAMES),
        classes=texture_targets.CLASS_NAMES,
        input_fingerprint=textures.compute_fingerprint(),
    )


def materialize_dataset(name: str, generator: SceneGenerator) -> Path:
    """Returns the cache directory with the dataset's images/, masks/ and classes.txt, rendering them if necessary."""

    def write_dataset(directory: Path) -> None:
        _log.info("Drawing %d synthetic %s scenes; this happens once.", generator.scene_count, name)
        class_list = "".join(f"{label}: {class_name}\n" for label, class_name in generator.classes.items())
        (directory / "classes.txt").write_bytes(class_list.encode())
        (directory / "images").mkdir()
        (directory / "masks").mkdir()
        parallel_map(functools.partial(_write_scene, directory, generator), range(generator.scene_count))

    fingerprint = compute_fingerprint(
        version=_SCENE_VERSION, inputs=generator.input_fingerprint, scene_count=generator.scene_count
    )
    return files.build_cache_directory(files.get_cache_directory("scenes") / fingerprint / name, write_dataset)


def _write_scene(directory: Path, generator: SceneGenerator, index: int) -> None:
    pixels, labels = generator.generate_scene(index)
    Image.fromarray(pixels).save(directory / "images" / f"{index:04}.jpg", quality=92)
    Image.fromarray(labels).save(directory / "masks" / f"{index:04}.png", compress_level=1)
