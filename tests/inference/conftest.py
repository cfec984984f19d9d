import pytest

from pcnet_jax import PromptSegmenter


@pytest.fixture(scope="session")
def sam():
    """SAM 2.1 tiny at a small input size. The first use downloads its weights."""
    return PromptSegmenter.load(image_size=256, precision="float32")
