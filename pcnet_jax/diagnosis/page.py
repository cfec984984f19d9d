"""Renders a diagnosis as one self-contained HTML page."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from pcnet_jax.data.io.image_encoding import encode_image
from pcnet_jax.diagnosis.failure_cases import ERROR_COLORS, FailureCase


def _encode_data_url(image: Image.Image) -> str:
    content = encode_image(image, "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(content).decode()}"


def render_page(document: Mapping[str, Any], failure_cases: Sequence[FailureCase]) -> bytes:
    """Returns the page as UTF-8, given the content of diagnosis.json and the cases to display.

    All names are escaped, and the page's content security policy forbids scripts and network requests.
    """
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"format_count": "{:,}".format, "encode_data_url": _encode_data_url}
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    return template.render(document, failure_cases=failure_cases, error_colors=ERROR_COLORS).encode(errors="replace")
