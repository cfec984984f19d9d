"""The entry point of training: builds the model, the data and the task from a config, and starts or resumes a run."""

import copy
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from pcnet_jax.errors import format_truncated_list
from pcnet_jax.inference.exports import Export, read_export
from pcnet_jax.migrations import configs
from pcnet_jax.models.backbones.base import Backbone
from pcnet_jax.models.backbones.loading import load_backbone
from pcnet_jax.models.backbones.registry import build_architecture
from pcnet_jax.models.base import FewShotModel, Model, SupervisedModel
from pcnet_jax.models.ops.precision import resolve_compute_dtype
from pcnet_jax.models.registry import build_model, get_model_options
from pcnet_jax.runtime import compilation, hosts
from pcnet_jax.storage import files
from pcnet_jax.training import resuming, supervised, work_directory
from pcnet_jax.training.config_checks import check_config
from pcnet_jax.training.dataset_splits import DatasetSplit, load_dataset_splits
from pcnet_jax.training.few_shot import FewShotTask
from pcnet_jax.training.loop import TrainingResult, run_training_loop
from pcnet_jax.training.run_description import ConfigOrigin, RunDescription
from pcnet_jax.training.task import Task
from pcnet_jax.training.work_directory import StoredRun

_log = logging.getLogger(__name__)


class _PreparedRun(NamedTuple):
    """`warm_start` is the `init_from` export, unless the run resumes from a checkpoint."""

    config: ConfigDict
    task: Task
    warm_start: Export | None
    description: RunDescription


def resolve_config(config: ConfigDict, architecture_config: Mapping[str, Any] | None = None) -> None:
    """Makes `config` explicit, in place: it lists every model and backbone option, and rounds the image sizes.

    An export of the run then does not depend on the defaults of later releases.

    Args:
        config: the config to modify.
        architecture_config: a stored config, whose `model` and `backbone` replace those of `config`.
    """
    if architecture_config:
        migrated_config = configs.migrate_config(architecture_config)
        config.model = ConfigDict(migrated_config["model"])
        config.backbone = ConfigDict(migrated_config["backbone"])
    model = build_model(config.model.name, config.model.options.to_dict(), np.float32)
    architecture = build_architecture(config.backbone.name, config.backbone.options.to_dict(), np.float32)
    config.model.options = ConfigDict(get_model_options(model))
    backbone_options = configs.get_backbone_options(config.backbone.name, architecture)
    config.backbone.options = ConfigDict(config.backbone.options.to_dict() | backbone_options)
    config.image_size = model.resolve_image_size(architecture, config.image_size)
    if config.inference_size:
        config.inference_size = model.resolve_image_size(architecture, config.inference_size)
    if config.feature_cache_gb:  # Cached features can only be reused for fixed views.
        config.data.fresh_augmentation = False


def build_network(
    config: ConfigDict, backbone_weights: str = "", export: Export | None = None
) -> tuple[Model, Backbone]:
    """Builds the model, and loads its backbone.

    Args:
        config: the run's config.
        backbone_weights: a weights file or hub name, which takes precedence over the export and the config.
        export: an export whose bundled backbone, if any, takes precedence over the config. The weights must match its
            checksum.
    """
    dtype = resolve_compute_dtype(config.precision)
    if export:
        backbone = dataclasses.replace(export, config=config.to_dict()).load_backbone(dtype, backbone_weights)
    else:
        weights = backbone_weights or config.backbone.weights
        backbone = load_backbone(config.backbone.name, weights, config.backbone.options.to_dict(), dtype)
    model = build_model(config.model.name, config.model.options.to_dict(), dtype)
    if isinstance(model, SupervisedModel):
        supervised.check_supervised_config(config)
    return model, backbone


def build_task(config: ConfigDict, model: Model, backbone: Backbone, splits: Sequence[DatasetSplit]) -> Task:
    """Returns the task for the model's type. For a supervised model, it also writes the classes into `config`."""
    if isinstance(model, FewShotModel):
        return FewShotTask(config, model, backbone, splits)
    assert isinstance(model, SupervisedModel)
    inferred_options = supervised.infer_model_options(model, splits)
    config.model.options = ConfigDict(config.model.options.to_dict() | inferred_options)
    return supervised.SupervisedTask(config, model.clone(**inferred_options), backbone, splits[0])


def _log_plan(config: ConfigDict, task: Task, splits: Sequence[DatasetSplit]) -> None:
    class_count = len(task.trained_classes)
    training_text = f"Training on {class_count} {'class' if class_count == 1 else 'classes'}"
    validation_classes = {name for split in splits for name in split.validation_class_names}
    validation_text = format_truncated_list(sorted(validation_classes), 8)
    if not validation_classes:
        _log.info("%s. Nothing is held out for validation, so the export will be the last checkpoint.", training_text)
    elif validation_classes.isdisjoint(task.trained_classes):
        _log.info("%s; validating on %s.", training_text, validation_text)
    else:
        _log.info("%s; validating on other images of %s.", training_text, validation_text)
    if config.inference_size not in (0, config.image_size):
        message = "Training uses image_size=%d; validation and the export use inference_size=%d."
        _log.info(message, config.image_size, config.inference_size)


def _describe_run(
    config: ConfigDict,
    origin: ConfigOrigin,
    task: Task,
    splits: Sequence[DatasetSplit],
    backbone: Backbone,
    predecessor: RunDescription | Export | None,
) -> RunDescription:
    """Builds run.json. It inherits the training history of `predecessor`: the stored run, or the initial export."""
    trained_classes = {*task.trained_classes, *(predecessor.trained_classes if predecessor else ())}
    trained_images: set[str] = set()
    if isinstance(task.model, SupervisedModel):
        trained_images.update(sample.content_hash for sample in splits[0].dataset.samples)
        trained_images.update(predecessor.trained_images if predecessor else ())

    config_values = config.to_dict()
    if isinstance(predecessor, RunDescription):
        # An export's fingerprint covers the model options as stored, so resuming must not add any.
        config_values["model"] = predecessor.config["model"]
        # The config still has the defaults with which the run started.
        stored_fingerprint = predecessor.origin.defaults_fingerprint if predecessor.origin else ""
        origin = origin._replace(defaults_fingerprint=stored_fingerprint)
    return RunDescription(
        config=config_values,
        origin=origin,
        backbone_checksum=backbone.checksum,
        data_fingerprints=[split.fingerprint for split in splits],
        trained_classes=sorted(trained_classes),
        trained_images=sorted(trained_images),
    )


def _prepare_new_run(config: ConfigDict, origin: ConfigOrigin) -> _PreparedRun:
    backbone_weights = config.backbone.weights  # A warm start replaces `config.backbone`.
    warm_start = read_export(config.init_from) if config.init_from else None
    resolve_config(config, warm_start.config if warm_start else None)
    model, backbone = build_network(config, backbone_weights, warm_start)
    splits = load_dataset_splits(config)
    task = build_task(config, model, backbone, splits)

    initial_export = warm_start or (read_export(config.grow_from) if config.grow_from else None)
    description = _describe_run(config, origin, task, splits, backbone, initial_export)
    _log_plan(config, task, splits)
    return _PreparedRun(config, task, warm_start, description)


def _prepare_resumed_run(
    config: ConfigDict, origin: ConfigOrigin, workdir: epath.Path, stored_run: StoredRun
) -> _PreparedRun:
    stored_description = stored_run.description
    backbone_weights = config.backbone.weights  # A warm start replaces `config.backbone`.
    init_export = read_export(config.init_from) if config.init_from else None
    # `init_from` may name a different export by now, so a run with a checkpoint takes its model from run.json.
    warm_start = None if stored_run.resume_step else init_export
    if warm_start:
        resolve_config(config, warm_start.config)
    else:
        resolve_config(config, stored_description.config if init_export else None)
    config = resuming.reconcile_config(workdir, stored_description, config, origin)

    has_same_backbone = init_export and init_export.backbone_checksum == stored_description.backbone_checksum
    model, backbone = build_network(config, backbone_weights, init_export if has_same_backbone else None)
    resuming.check_backbone_unchanged(workdir, stored_description, backbone.checksum)
    splits = load_dataset_splits(config)
    resuming.check_data_unchanged(workdir, stored_run, splits, config.train.steps)
    task = build_task(config, model, backbone, splits)

    description = _describe_run(config, origin, task, splits, backbone, stored_description)
    _log_plan(config, task, splits)
    return _PreparedRun(config, task, warm_start, description)


def _check_hosts_agree(run: _PreparedRun) -> None:
    """Raises `PcnetError` unless all hosts have the same config, initial weights and data."""
    config_values = resuming.flatten_config(run.config.to_dict())
    shared_values = {key: value for key, value in config_values.items() if key not in resuming.HOST_LOCAL_KEYS}
    warm_start_fingerprint = run.warm_start.compute_model_fingerprint() if run.warm_start else None
    shared_values["their weights"] = (run.description.backbone_checksum, warm_start_fingerprint)
    shared_values["their data"] = run.description.data_fingerprints
    hosts.require_equal_across_hosts(shared_values)


def train(config: ConfigDict, directory: files.PathLike, origin: ConfigOrigin) -> TrainingResult:
    """Starts a run in the work directory `directory`, or resumes the one that is there. Every host must call it.

    Args:
        config: a config from `load_recipe`. It is not modified.
        directory: a local directory or a gs:// path.
        origin: the result of `resuming.describe_origin` for the same recipe and overrides.
    """
    compilation.enable_compilation_cache()
    config = copy.deepcopy(config)
    with hosts.propagate_errors():
        check_config(config)
        workdir = work_directory.resolve_path(directory)
        if config.backbone.weights and Path(config.backbone.weights).exists():
            # The export records this path, and may be loaded from any working directory.
            config.backbone.weights = str(Path(config.backbone.weights).absolute())

    with files.wrap_write_errors(workdir), work_directory.acquire_lock(workdir):
        stored_run = work_directory.find_stored_run(workdir)
        with hosts.propagate_errors():
            if stored_run:
                run = _prepare_resumed_run(config, origin, workdir, stored_run)
            else:
                run = _prepare_new_run(config, origin)
        _check_hosts_agree(run)

        total_steps = run.config.train.steps
        if stored_run and stored_run.resume_step >= total_steps:
            return TrainingResult(stored_run.resume_step, stored_run.resume_step, total_steps)
        hosts.run_on_leader(lambda: work_directory.write_description(workdir, run.description))
        return run_training_loop(run.task, run.config, workdir, run.warm_start.params if run.warm_start else None)
