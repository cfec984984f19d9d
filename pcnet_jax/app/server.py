"""The HTTP API. Requests identify images by index, never by path, so they cannot reach other files."""

import dataclasses
import json
import math
import mimetypes
import socket
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import uvicorn
from fastapi import Depends, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse, Response
from fastapi.staticfiles import StaticFiles
from PIL import Image, ImageColor
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from pcnet_jax.app import access_control
from pcnet_jax.app.edits import Edit
from pcnet_jax.app.history import ClassCommand, Direction
from pcnet_jax.app.result_exporter import ResultExporter
from pcnet_jax.app.suggestions import DEFAULT_THRESHOLD_PERCENT, THRESHOLD_PERCENTS
from pcnet_jax.app.workspace import EditConflictError, ImageRow, LabelThumbnail, Snapshot, Workspace
from pcnet_jax.data.io import images
from pcnet_jax.data.io.image_encoding import encode_image
from pcnet_jax.errors import PcnetError
from pcnet_jax.structures.boxes import Box
from pcnet_jax.structures.label_maps import IGNORE_INDEX
from pcnet_jax.visualization import drawing

_THUMBNAIL_SIZE = 320  # pixels on the longer side
_MAX_DISPLAY_SIZE = 2560
_CACHE_HEADERS = {"cache-control": "private, max-age=3600"}


def _round_threshold(percent: int) -> int:
    return min(THRESHOLD_PERCENTS, key=lambda supported: abs(supported - percent))


ThresholdPercent = Annotated[int, AfterValidator(_round_threshold)]


class _RequestBody(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class _PollRequest(_RequestBody):
    """`since` is the last revision that the page received. `visible` are the indices of the overview's images."""

    since: int
    threshold: ThresholdPercent
    visible: Annotated[list[int], Field(max_length=500)] = []


class _OpenImageRequest(_RequestBody):
    """`upcoming` are the indices of the images that the user will open next."""

    threshold: ThresholdPercent
    upcoming: Annotated[list[int], Field(max_length=2)] = []


class _PrepareViewportRequest(_RequestBody):
    """`visible` is the part of the image on screen, as (x0, y0, x1, y1) in pixels."""

    visible: tuple[float, float, float, float]


class _EditRequest(_RequestBody):
    edit: Edit
    threshold: ThresholdPercent = DEFAULT_THRESHOLD_PERCENT


class _HistoryRequest(_RequestBody):
    direction: Direction
    threshold: ThresholdPercent


class _ClassRequest(_RequestBody):
    action: Literal["add", "rename", "remove", "colour"]
    name: str
    new_name: str = ""
    colour: Annotated[str, Field(pattern="^#[0-9a-f]{6}$")] = "#000000"


class _ExportRequest(_RequestBody):
    threshold: ThresholdPercent
    formats: list[Literal["coco", "labelme", "yolo"]]
    pixel_size: str


def _to_json_response(value: object) -> Response:
    # The JSON is ASCII, because a file name may not be valid UTF-8.
    return Response(json.dumps(value), media_type="application/json")


def _to_jpeg_response(image: Image.Image) -> Response:
    content = encode_image(image, "JPEG", quality=92, subsampling=0)
    return Response(content, media_type="image/jpeg", headers=_CACHE_HEADERS)


def _serialize_snapshot(snapshot: Snapshot, selected_id: int | None, row: ImageRow) -> dict[str, object]:
    """Returns the JSON value of `Snapshot` in static/api.js."""
    annotations = snapshot.annotations
    instances = [
        {
            "id": instance.id,
            "name": instance.name,
            "suggested": instance.id in annotations.suggested_ids,
            "area": instance.area,
            "polygons": [vertices.ravel().tolist() for vertices in instance.polygons],
        }
        for instance in annotations.instances
    ]
    return {
        "index": snapshot.image_index,
        "version": snapshot.version,
        "state": annotations.state,
        "height": annotations.image_shape[0],
        "width": annotations.image_shape[1],
        "instances": instances,
        "selected": selected_id,
        "row": row,
    }


def _render_overlay(thumbnail: LabelThumbnail, class_colors: list[str]) -> Image.Image:
    """Returns an RGBA overlay with opaque boundaries. Confirmed labels are tinted, and others are hatched."""
    label_map = thumbnail.label_map
    palette = np.full((IGNORE_INDEX + 1, 4), 128, np.uint8)
    palette[1 : len(class_colors) + 1, :3] = np.reshape(list(map(ImageColor.getrgb, class_colors)), (-1, 3))
    hatching = np.indices(label_map.shape).sum(axis=0) % 8 < 3
    interior_alpha = 110 if thumbnail.is_confirmed else 130 * hatching
    overlay = palette[label_map]
    overlay[..., 3] = np.where(drawing.find_boundaries(label_map, 2), 255, interior_alpha) * (label_map > 0)
    return Image.fromarray(overlay)


def _add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(PcnetError)
    @app.exception_handler(OSError)
    def handle_error(_request: Request, error: Exception) -> Response:
        if isinstance(error, EditConflictError):
            status = HTTPStatus.CONFLICT
        elif isinstance(error, PcnetError):
            status = HTTPStatus.BAD_REQUEST
        else:
            status = HTTPStatus.INSUFFICIENT_STORAGE
        return PlainTextResponse(str(error).encode(errors="replace"), status)

    @app.exception_handler(RequestValidationError)
    def handle_malformed_request(_request: Request, _error: Exception) -> Response:
        return PlainTextResponse("This request is malformed; reload the page.", HTTPStatus.BAD_REQUEST)


def _add_project_routes(
    app: FastAPI, workspace: Workspace, exporter: ResultExporter, title: str, threshold: float | None
) -> None:
    """Adds the routes for the status, the class list and the export."""
    store = workspace.store

    @app.get("/api/project")
    def get_project() -> Response:
        project = {
            "title": title,
            "labels": str(store.directory),
            "names": list(workspace.names),
            "threshold": threshold or 0.5,
            "export_settings": store.export_settings,
        }
        return _to_json_response(project)

    @app.post("/api/poll")
    def poll_status(request: _PollRequest) -> Response:
        visible_indices = [index for index in request.visible if 0 <= index < len(workspace.names)]
        workspace.scheduler.prioritize_images(visible_indices=visible_indices)
        changes = workspace.list_changed_rows(request.since, request.threshold)
        classes = [
            {"id": store.class_ids[name], "name": name, "colour": colour} for name, colour in store.classes.items()
        ]
        scheduler_status = workspace.scheduler.get_status()
        status = {
            "revision": changes.revision,
            "rows": changes.rows,
            "classes": classes,
            "activity": scheduler_status.activity,
            "learning": scheduler_status.is_adapting,
            "fresh": scheduler_status.current_suggestion_count,
            "failure": scheduler_status.error,
            "agreements": workspace.history.get_recent_agreements(),
            "pending_confirmations": scheduler_status.pending_confirmation_count,
            "export": dataclasses.asdict(exporter.status),
        }
        return _to_json_response(status)

    @app.post("/api/classes")
    def change_class(request: _ClassRequest) -> None:
        value = request.colour if request.action == "colour" else request.new_name
        workspace.change_class(ClassCommand(request.action, request.name, value))

    @app.post("/api/export")
    def start_export(request: _ExportRequest) -> None:
        exporter.start(request.threshold, request.formats, request.pixel_size)

    @app.post("/api/export/cancel")
    def cancel_export() -> None:
        exporter.cancel()


def _add_image_routes(app: FastAPI, workspace: Workspace) -> None:
    """Adds the routes that read or edit one image."""
    models = workspace.models

    def validate_index(index: int) -> int:
        if not 0 <= index < len(workspace.names):
            raise PcnetError(f"The image index must be from 0 to {len(workspace.names) - 1}, got {index}.")
        return index

    ImageIndex = Annotated[int, Depends(validate_index)]

    def describe_snapshot(snapshot: Snapshot, selected_id: int | None, threshold_percent: int) -> dict[str, object]:
        row = workspace.describe_image(snapshot.image_index, threshold_percent)
        return _serialize_snapshot(snapshot, selected_id, row)

    @app.post("/api/images/{index}/open")
    def open_image(index: ImageIndex, request: _OpenImageRequest) -> Response:
        workspace.scheduler.prioritize_images(active_indices=[index, *map(validate_index, request.upcoming)])
        snapshot = workspace.open_image(index, request.threshold)
        return _to_json_response(describe_snapshot(snapshot, None, request.threshold))

    @app.post("/api/images/{index}/prepare")
    def prepare_viewport(index: ImageIndex, request: _PrepareViewportRequest) -> None:
        workspace.prepare_viewport(index, request.visible)

    @app.post("/api/images/{index}/edit")
    def edit_image(index: ImageIndex, request: _EditRequest) -> Response:
        result = workspace.edit_image(index, request.edit)
        return _to_json_response(describe_snapshot(result.snapshot, result.selected_id, request.threshold))

    @app.post("/api/history")
    def step_history(request: _HistoryRequest) -> Response:
        result = workspace.step_history(request.direction)
        snapshot = result.snapshot and describe_snapshot(result.snapshot, result.selected_id, request.threshold)
        return _to_json_response({"message": result.message, "snapshot": snapshot})

    @app.get("/api/images/{index}/pixels")
    def get_pixels(
        index: ImageIndex, box: Annotated[list[int] | None, Query(min_length=4, max_length=4)] = None
    ) -> Response:
        """Returns the image, or its crop `box` (x0, y0, x1, y1), downsampled to at most `_MAX_DISPLAY_SIZE`."""
        pixels = images.to_rgb8(models.read_image(index))
        if box:
            pixels = pixels[Box.from_points(np.clip(box, 0, 1 << 30), pixels.shape).slices]
        image = Image.fromarray(pixels)
        return _to_jpeg_response(image.reduce(math.ceil(max(image.size) / _MAX_DISPLAY_SIZE)))

    @app.get("/api/images/{index}/thumbnail")
    def get_thumbnail(index: ImageIndex) -> Response:
        pixels = images.read_thumbnail(models.image_paths[index], _THUMBNAIL_SIZE, models.bands)
        return _to_jpeg_response(Image.fromarray(pixels))

    @app.get("/api/images/{index}/overlay")
    def get_overlay(index: ImageIndex, threshold: ThresholdPercent) -> Response:
        thumbnail = workspace.read_label_thumbnail(index, threshold, _THUMBNAIL_SIZE)
        overlay = _render_overlay(thumbnail, list(workspace.store.classes.values()))
        return Response(encode_image(overlay, "PNG", compress_level=1), media_type="image/png")


def create_app(workspace: Workspace, exporter: ResultExporter, title: str, threshold: float | None = None) -> FastAPI:
    """Returns the application, without access control. `threshold` is the page's initial probability threshold."""
    app = FastAPI(openapi_url=None)
    _add_error_handlers(app)
    _add_project_routes(app, workspace, exporter, title, threshold)
    _add_image_routes(app, workspace)
    mimetypes.add_type("text/javascript", ".js")  # Windows may map it to text/plain, which browsers do not execute
    app.mount("/", StaticFiles(directory=Path(__file__).parent / "static", html=True))
    return app


def serve(app: FastAPI, listener: socket.socket, token: str, one_time_token: str) -> None:
    """Serves `app` on `listener` until Ctrl-C. See `add_access_control` for the tokens."""
    config = uvicorn.Config(
        access_control.add_access_control(app, token, one_time_token),
        proxy_headers=False,
        log_level="warning",
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=2,
    )
    uvicorn.Server(config).run([listener])
