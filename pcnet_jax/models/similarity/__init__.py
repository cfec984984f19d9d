"""The default few-shot models, `SimilarityNet` and its extension `ContrastNet`, on a frozen DINOv2.

A cue is one channel of parameter-free similarity between the query and the support set. An axis of size `2*classes`
holds all classes' foregrounds, followed by all classes' backgrounds.
"""
