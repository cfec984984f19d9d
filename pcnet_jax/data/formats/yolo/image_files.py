"""Encodes the images of an exported YOLO dataset."""

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from pcnet_jax.data.io import image_encoding, images
from pcnet_jax.data.io.images import RgbImage

_COLOR_MARKERS = ("APP0", "APP2", "APP14")  # JFIF, the ICC profile and Adobe's color transform.
_START_OF_IMAGE = b"\xff\xd8\xff"
_END_OF_IMAGE = b"\xff\xd9"


def _is_plain_jpeg(content: bytes) -> bool:
    """Returns whether `content` is an RGB or grayscale JPEG with neither metadata nor appended data."""
    with images.open_image(content) as image:
        if not isinstance(image, JpegImageFile) or image.format != "JPEG" or image.mode not in ("RGB", "L"):
            return False
        has_metadata = any(marker not in _COLOR_MARKERS for marker, _ in image.applist)
    # Phones append further images and videos to a JPEG.
    return not has_metadata and content.count(_START_OF_IMAGE) == 1 and content.endswith(_END_OF_IMAGE)


def encode_image(source: images.ImageSource, pixels: RgbImage) -> bytes:
    """Returns the image as an upright JPEG without metadata, such as a GPS position.

    Args:
        source: the original image. Bytes that already are such a JPEG are returned unchanged.
        pixels: the decoded upright image, which is encoded otherwise.
    """
    if isinstance(source, bytes) and _is_plain_jpeg(source):
        return source
    return image_encoding.encode_image(Image.fromarray(pixels), "JPEG", quality=95, subsampling=0)
