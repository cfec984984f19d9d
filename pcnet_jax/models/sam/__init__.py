"""The image model of SAM 2.1 tiny, which predicts an object's mask from point and box prompts."""
