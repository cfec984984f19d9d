"""Inference: `Segmenter`, `PromptSegmenter`, the pure functions of `Network`, and exported models."""
