"""Annotate an image in your browser, and get suggestions for the rest of the directory."""

import argparse
import contextlib
import functools
import os
import secrets
import socket
import sys
import threading
import webbrowser
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from pcnet_jax.cli import options, process
from pcnet_jax.errors import PcnetError

if TYPE_CHECKING:
    from pcnet_jax import PromptSegmenter
    from pcnet_jax.app.label_store import LabelStore
    from pcnet_jax.app.workspace import Workspace

_DEFAULT_PORT = 8765
_SCHEDULER_DELAY_SECONDS = 0.5  # loading the models at once would delay the page's first responses


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", type=Path, metavar="IMAGES", help="a directory of images, or a video")
    parser.add_argument("--out", type=options.parse_local_path, help="the labels directory (default: IMAGES-labels)")
    parser.add_argument("--labels", help="a dataset in any supported format, whose labels are imported")
    parser.add_argument(
        "--every",
        type=options.parse_positive_int,
        metavar="N",
        help="label every Nth frame of a video (default: up to 200 evenly spaced frames)",
    )
    add_server_arguments(parser)
    options.add_model_arguments(parser)
    options.add_reading_arguments(parser)


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, help=f"0 selects a free port (default: {_DEFAULT_PORT}, if it is free)")
    parser.add_argument("--no-browser", dest="browser", action="store_false", help="only print the link")


def _create_listener(port: int | None) -> socket.socket:
    """Listens on the loopback interface. A `port` of None means the default port, or else any free one."""
    try:
        return socket.create_server(("127.0.0.1", _DEFAULT_PORT if port is None else port))
    except (OSError, OverflowError) as error:
        if port is None:
            return _create_listener(0)
        raise PcnetError(f"Cannot listen on --port={port} ({error}); choose another, or --port=0.") from error


def _format_model_flags(arguments: argparse.Namespace) -> list[str]:
    """Returns the flags that a later `pcnet segment` needs to use the app's support set."""
    names = ("model", "image_size", "min_area", "backbone_weights", "recipe")
    values = {name: getattr(arguments, name) for name in names}
    values["bands"] = ",".join(map(str, arguments.bands))
    flags = [f"--{name}={value}" for name, value in values.items() if value]
    if arguments.zoom is not None:
        flags.append("--zoom" if arguments.zoom else "--no-zoom")
    return flags


def _import_labels(arguments: argparse.Namespace, image_paths: Mapping[str, Path], store: "LabelStore") -> None:
    from pcnet_jax.app import startup
    from pcnet_jax.data import review
    from pcnet_jax.data.loading import load_dataset
    from pcnet_jax.inference.prompts.mask_generator import PromptMaskGenerator

    read_options = options.build_read_options(arguments).skip_unannotated_by_default()
    dataset = review.select_reviewed(load_dataset(arguments.labels, read_options))
    dataset = PromptMaskGenerator(arguments.model, arguments.precision).generate_masks(dataset)
    startup.import_labels(dataset, image_paths, store)


def _create_workspace(
    arguments: argparse.Namespace, image_paths: Mapping[str, Path], store: "LabelStore"
) -> "Workspace":
    from pcnet_jax.app.model_service import ModelService
    from pcnet_jax.app.workspace import Workspace

    def load_sam() -> "PromptSegmenter":
        from pcnet_jax import PromptSegmenter

        return PromptSegmenter.load(arguments.model, precision=arguments.precision)

    load_segmenter = functools.partial(options.load_segmenter, arguments)
    models = ModelService(list(image_paths.values()), load_sam, load_segmenter, arguments.bands)
    return Workspace(list(image_paths), store, models)


def run(arguments: argparse.Namespace) -> NoReturn:
    """Serves the app until Ctrl-C, and then exits the process."""
    input_path = Path(os.path.abspath(arguments.images.expanduser()))
    if not input_path.exists():
        raise PcnetError(f"{arguments.images} does not exist; IMAGES must be a directory of images, or a video.")
    title = input_path.name if input_path.is_dir() else input_path.stem
    label_directory = Path(os.path.abspath(arguments.out or input_path.parent / f"{title}-labels"))

    from pcnet_jax.app import startup
    from pcnet_jax.app.label_store import LabelStore
    from pcnet_jax.data.io import video

    image_directory = input_path
    if video.is_video(input_path):
        image_directory = startup.sample_frames(input_path, label_directory, arguments.every)
    image_paths = startup.find_images_by_name(image_directory)
    with (
        contextlib.closing(LabelStore(label_directory, image_paths)) as store,
        _create_listener(arguments.port) as listener,
    ):
        token, one_time_token = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        print(f"{origin}/{token}/")
        print(
            f"{len(image_paths)} images. Labels are saved in {label_directory} as you work. Ctrl-C stops.", flush=True
        )
        if arguments.labels:
            _import_labels(arguments, image_paths, store)

        from pcnet_jax.app import server
        from pcnet_jax.app.result_exporter import ResultExporter

        workspace = _create_workspace(arguments, image_paths, store)
        results_directory = label_directory.with_name(f"{label_directory.name.removesuffix('-labels')}-results")
        exporter = ResultExporter(workspace, image_directory, results_directory, _format_model_flags(arguments))
        app = server.create_app(workspace, exporter, title, arguments.threshold)
        threading.Timer(_SCHEDULER_DELAY_SECONDS, workspace.scheduler.start).start()
        if arguments.browser:
            threading.Thread(target=webbrowser.open, args=[f"{origin}/{one_time_token}"], daemon=True).start()
        with contextlib.suppress(KeyboardInterrupt):
            server.serve(app, listener, token, one_time_token)
    # Every change is saved already, and a normal exit could wait for a thread that is downloading weights.
    sys.stdout.flush()
    os._exit(process.INTERRUPTED_EXIT_CODE)
