"""The command-line options that several commands share, and their conversion to the package's types."""

import argparse
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pcnet_jax.errors import PcnetError

if TYPE_CHECKING:
    from pcnet_jax.data.dataset import Dataset, ReadOptions
    from pcnet_jax.evaluation.episode_plan import EvaluationSelection
    from pcnet_jax.evaluation.fixed_support import FixedSupportTask
    from pcnet_jax.inference.segmenter import Segmenter

DEFAULT_FEATURE_CACHE_GB = 4.0
MODEL_HELP = "a model directory from `pcnet export` (default: the shipped model)"


class FixedSupportEvaluation(NamedTuple):
    """The task to score on every image, and its support set. A supervised model has no support set."""

    task: "FixedSupportTask | None"
    support_dataset: "Dataset | None"


def parse_comma_separated(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def parse_positive_int(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer >= 1, got {text!r}")
    return int(text)


def parse_local_path(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"must be a local path, got {text}; write to a local directory and copy it")
    return Path(text)


def _parse_bands(text: str) -> tuple[int, ...]:
    return tuple(map(parse_positive_int, parse_comma_separated(text)))


def _parse_folds(text: str) -> list[int]:
    if text == "all":
        return [0, 1, 2, 3]
    try:
        return [int(item) for item in parse_comma_separated(text)]
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be 'all' or comma-separated fold indices, got {text!r}") from None


def add_queries_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--queries",
        type=parse_positive_int,
        default=1,
        help="the number of episodes that share each support set (default: 1)",
    )


def add_selection_arguments(parser: argparse._ActionsContainer) -> None:
    """Adds the options that select the images, classes and episodes to evaluate."""
    parser.add_argument("--seed", type=int, default=0, help="the seed for sampling episodes (default: 0)")
    parser.add_argument(
        "--fold", type=_parse_folds, default=[], help="the folds to evaluate: 0 to 3, comma-separated, or all"
    )
    parser.add_argument(
        "--folds",
        default="auto",
        help="how classes are assigned to folds: auto, consecutive, interleaved, or a file with one line per fold",
    )
    parser.add_argument(
        "--images", choices=("all", "train", "test"), help="the image split to evaluate (default: the protocol's)"
    )
    parser.add_argument(
        "--unreviewed", action="store_true", help="accept unreviewed predictions of `pcnet segment` as ground truth"
    )
    parser.add_argument(
        "--classes", type=parse_comma_separated, default=[], help="evaluate only these classes, comma-separated"
    )
    parser.add_argument(
        "--list", type=Path, help="a published list of episodes or classes: a file, or a directory of such files"
    )


def build_selection(arguments: argparse.Namespace, dataset: "Dataset", shots: list[int]) -> "EvaluationSelection":
    """Validates the options of `add_selection_arguments` against `dataset`, and returns them as a selection."""
    from pcnet_jax.data.folds import resolve_class_names
    from pcnet_jax.evaluation.episode_plan import EvaluationSelection

    if arguments.seed < 0:
        raise PcnetError(f"--seed must not be negative, got {arguments.seed}.")
    resolve_class_names(dataset, arguments.classes, "--classes")  # rejects a misspelling before a model is loaded
    return EvaluationSelection(
        shots=shots,
        seed=arguments.seed,
        folds=arguments.fold,
        fold_scheme=arguments.folds,
        classes=arguments.classes,
        list_path=arguments.list,
    )


def load_ground_truth(arguments: argparse.Namespace, split: str) -> "Dataset":
    """Loads the `split` ("all", "train" or "test") of `--data`, and converts its boxes and points to masks."""
    from pcnet_jax.data import folds, review
    from pcnet_jax.data.loading import load_dataset
    from pcnet_jax.inference.prompts.mask_generator import PromptMaskGenerator

    dataset = load_dataset(arguments.data, build_read_options(arguments))
    if not arguments.unreviewed:
        dataset = review.require_reviewed(dataset, "--unreviewed")
    dataset = folds.select_split(dataset, split)
    return PromptMaskGenerator(arguments.model, arguments.precision).generate_masks(dataset)


def print_generated_mask_notice(mask_count: int) -> None:
    if mask_count:
        print(
            f"The truth has {mask_count} outlines that SAM 2.1 made from boxes and points, and that nobody has checked."
        )


def build_fixed_support_evaluation(
    arguments: argparse.Namespace, segmenter: "Segmenter", dataset: "Dataset", selection: "EvaluationSelection"
) -> FixedSupportEvaluation:
    """Returns the evaluation for `--support` or for a supervised model. Its task is None for episodic evaluation."""
    from pcnet_jax.data.loading import load_support_dataset
    from pcnet_jax.evaluation import fixed_support

    if arguments.support:
        read_options = dataclasses.replace(build_read_options(arguments), split="")
        support_dataset = load_support_dataset(arguments.support, read_options)
        support_dataset = segmenter.mask_generator.generate_masks(support_dataset)
        task = fixed_support.build_few_shot_task(segmenter, dataset, support_dataset, arguments.negatives)
        return FixedSupportEvaluation(task, support_dataset)
    if not segmenter.is_supervised:
        return FixedSupportEvaluation(None, None)
    if arguments.list or arguments.episodes:
        raise PcnetError("--list and --episodes do not apply to a supervised model, which is scored on every image.")
    task = fixed_support.build_supervised_task(segmenter, dataset, selection, arguments.images in (None, "test"))
    return FixedSupportEvaluation(task, None)


def add_host_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("multi-host")
    group.add_argument(
        "--multihost", action="store_true", help="discover the other hosts of a TPU slice, or a Slurm or MPI job"
    )
    group.add_argument(
        "--coordinator",
        metavar="HOST:PORT",
        help="the address of host 0, instead of discovery; requires --num_hosts and --host_index",
    )
    group.add_argument("--num_hosts", type=parse_positive_int, help="the number of hosts in the job")
    group.add_argument("--host_index", type=int, help="the index of this host, from 0")


def connect_hosts(arguments: argparse.Namespace) -> None:
    """Joins the multi-host job that the options describe, if any. Call it before anything uses a device."""
    coordinator, host_count, host_index = arguments.coordinator, arguments.num_hosts, arguments.host_index
    is_set = [value is not None for value in (coordinator, host_count, host_index)]
    if any(is_set) and not (all(is_set) and ":" in coordinator):
        raise PcnetError(
            "Pass --coordinator=HOST:PORT, --num_hosts and --host_index together, or --multihost alone; got "
            f"coordinator={coordinator}, num_hosts={host_count} and host_index={host_index}."
        )
    if arguments.multihost or coordinator:
        from pcnet_jax.runtime import hosts

        hosts.connect_hosts(coordinator, host_count, host_index)


def add_negatives_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--negatives",
        type=Path,
        metavar="DIR",
        help="images that contain none of the classes, which are encoded with --support",
    )


def has_support_dataset(arguments: argparse.Namespace) -> bool:
    """Returns whether `--support` names a labelled dataset, and not a saved support."""
    return bool(arguments.support) and not arguments.support.endswith(".safetensors")


def check_negatives(arguments: argparse.Namespace) -> None:
    """Raises `PcnetError` if `--negatives` does not exist, or has no support set to be encoded with."""
    if arguments.negatives and not has_support_dataset(arguments):
        raise PcnetError(
            "--negatives are encoded with the support set, so --support must be a labelled directory or annotation "
            f"file, got {arguments.support!r}."
        )
    if arguments.negatives and not arguments.negatives.exists():
        raise PcnetError(f"{arguments.negatives} does not exist; --negatives must be a directory of images.")


def add_recipe_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--recipe", help="a recipe file to run first, which registers the model's custom backbone")


def run_recipe(arguments: argparse.Namespace) -> None:
    if arguments.recipe:
        from pcnet_jax.recipes import load_recipe

        load_recipe(arguments.recipe)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", help=MODEL_HELP)
    group.add_argument("--image_size", type=parse_positive_int, help="the side of the network's input, in pixels")
    group.add_argument("--threshold", type=float, help="the probability above which a pixel is foreground")
    group.add_argument("--min_area", type=int, default=0, help="remove connected components with fewer pixels")
    group.add_argument(
        "--zoom", action=argparse.BooleanOptionalAction, help="segment small or thin objects in magnified tiles"
    )
    group.add_argument(
        "--no-adapt", dest="adapt", action="store_false", help="do not fine-tune the head on the support set"
    )
    group.add_argument(
        "--precision",
        choices=("auto", "float32", "bfloat16"),
        default="auto",
        help="the data type of matrix products (default: auto)",
    )
    group.add_argument(
        "--backbone_weights", default="", help="the backbone's safetensors file, if it has moved since the export"
    )
    group.add_argument(
        "--feature_cache_gb",
        type=float,
        help="the size of the disk cache of backbone features, in GB; 0 disables it "
        f"(default: {DEFAULT_FEATURE_CACHE_GB:g} on a CPU)",
    )
    add_recipe_argument(group)


def load_segmenter(arguments: argparse.Namespace) -> "Segmenter":
    """Loads the segmenter that the options of `add_model_arguments` and `--bands` describe."""
    from pcnet_jax.inference.segmenter import Segmenter
    from pcnet_jax.runtime.devices import is_accelerator

    run_recipe(arguments)
    cache_gb = arguments.feature_cache_gb
    if cache_gb is None and not is_accelerator():  # an accelerator computes features faster than a disk reads them
        cache_gb = DEFAULT_FEATURE_CACHE_GB
    return Segmenter.load(
        arguments.model,
        image_size=arguments.image_size,
        threshold=arguments.threshold,
        min_area=arguments.min_area,
        zoom=arguments.zoom,
        adapt=arguments.adapt,
        precision=arguments.precision,
        backbone_weights=arguments.backbone_weights,
        bands=arguments.bands,
        feature_cache_gb=cache_gb,
    )


def get_non_default_flags(
    arguments: argparse.Namespace, add_arguments: Callable[[argparse.ArgumentParser], None]
) -> dict[str, object]:
    """Returns the flags of a group whose values differ from their defaults, by name without the leading dashes.

    Args:
        arguments: the parsed command line.
        add_arguments: defines the group, as `add_model_arguments` does.

    Returns:
        Each flag's value. A flag that takes no value, such as `no-adapt`, maps to True.
    """
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    flags: dict[str, object] = {}
    for name, default in vars(parser.parse_args([])).items():
        value = getattr(arguments, name)
        if value == default:
            continue
        if value is False:
            flags[f"no-{name}"] = True
        else:
            flags[name] = ",".join(map(str, value)) if isinstance(value, tuple) else value
    return flags


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading labels")
    group.add_argument(
        "--mask_values",
        choices=("auto", "binary", "labels"),
        default="auto",
        help="whether a mask has one foreground class, or one class per pixel value (default: auto)",
    )
    group.add_argument("--class_list", default="", help="a file of class names, or voc or coco")
    group.add_argument("--image_pattern", default="", help="a glob pattern for the images, such as 'image_*.png'")
    group.add_argument("--mask_pattern", default="", help="a glob pattern for their masks, such as 'labels_*.png'")
    group.add_argument(
        "--boxes",
        choices=("outline", "fill"),
        default="outline",
        help="convert boxes and points to masks with SAM 2.1, or fill them as drawn (default: outline)",
    )
    group.add_argument("--bands", type=_parse_bands, default=(), help="the TIFF bands to read, such as 2 or 3,2,1")
    group.add_argument(
        "--unannotated",
        choices=("auto", "negative", "skip"),
        default="auto",
        help="whether images that are listed without annotations are negatives, or are skipped (default: auto)",
    )
    group.add_argument("--split", default="", help="the dataset's named split to read, such as val")


def build_read_options(arguments: argparse.Namespace) -> "ReadOptions":
    """Returns the options of `add_reading_arguments`."""
    from pcnet_jax.data.dataset import ReadOptions

    return ReadOptions(
        mask_values=arguments.mask_values,
        classes=arguments.class_list,
        image_pattern=arguments.image_pattern,
        mask_pattern=arguments.mask_pattern,
        boxes=arguments.boxes,
        bands=arguments.bands,
        unannotated=arguments.unannotated,
        split=arguments.split,
    )
