"""The app's server in this process, with a stub for SAM and with responses that can be delayed."""

import asyncio
import contextlib
import socket
import threading
import types

import numpy as np
import uvicorn

from pcnet_jax import Instance
from pcnet_jax.app import access_control, server
from pcnet_jax.app.history import ClassCommand
from pcnet_jax.app.label_store import LabelStore
from pcnet_jax.app.model_service import ModelService
from pcnet_jax.app.result_exporter import ResultExporter
from pcnet_jax.app.workspace import Workspace
from pcnet_jax.inference.prompts.outline import CropLogits
from pcnet_jax.structures.boxes import Box
from tests.helpers.common import make_noise_image, save_image

IMAGE_SIZE = 64
SHAPE = (IMAGE_SIZE, IMAGE_SIZE)


def segment_deterministically(points=(), labels=(), box=None, logits=None, within=None):
    """Stubs SAM: a box is filled, a first click gives 3 × 3 pixels, and a further click sets or clears its pixel."""
    mask = logits.grid > 0 if logits else np.zeros(SHAPE, bool)
    x, y = map(int, points[-1]) if points else (0, 0)
    if logits:
        mask[y, x] = labels[-1]
    else:
        mask[Box.from_points(box or (x - 1, y - 1, x + 2, y + 2), SHAPE).slices] = True
    whole_image = Box(0, 0, *SHAPE)
    return types.SimpleNamespace(
        instance=Instance(whole_image, mask, SHAPE).replace_mask(mask),
        logits=CropLogits(whole_image, mask - 0.5),
        alternatives=(),
        is_truncated=False,
    )


@contextlib.contextmanager
def serve_stub_app(directory, image_count, class_names):
    """Yields the `url`, the `workspace` and `exporter`, the requested `paths`, and a replaceable `get_delay`."""
    image_paths = {
        f"{i}": save_image(directory / "images" / f"{i}.png", make_noise_image(i, SHAPE)) for i in range(image_count)
    }
    models = ModelService(list(image_paths.values()), None, None)
    models.sam.set_result(types.SimpleNamespace(image_size=4 * IMAGE_SIZE))
    models.prepare_segment_fn = lambda *_: segment_deterministically
    workspace = Workspace(list(image_paths), LabelStore(directory / "labels", image_paths), models)
    for name in class_names:
        workspace.change_class(ClassCommand("add", name))
    workspace.history.clear()
    exporter = ResultExporter(workspace, directory / "images", directory / "results")
    application = access_control.add_access_control(
        server.create_app(workspace, exporter, "test"), "token", "one-time-token"
    )
    app = types.SimpleNamespace(workspace=workspace, exporter=exporter, paths=[], get_delay=lambda: 0)

    async def handle_with_delays(scope, receive, send):
        async def send_with_delay(message):
            await asyncio.sleep(app.get_delay() if message["type"] == "http.response.start" else 0)
            await send(message)

        app.paths.append(scope["path"])
        await asyncio.sleep(app.get_delay())
        await application(scope, receive, send_with_delay)

    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.closing(workspace.store):
        app.url = f"http://127.0.0.1:{listener.getsockname()[1]}/token/"
        config = uvicorn.Config(handle_with_delays, log_level="warning", lifespan="off", ws="none", interface="asgi3")
        http_server = uvicorn.Server(config)
        thread = threading.Thread(target=http_server.run, args=[[listener]])
        thread.start()
        try:
            yield app
        finally:
            http_server.should_exit = http_server.force_exit = True
            thread.join()
