"""Procedurally generated datasets.

A scene is a pure function of its index, so the order of the random draws in this package determines every pixel.
Increment `generators._SCENE_VERSION` with any change to the output.

Two random generators recur: `class_rng` is seeded by the class, and fixes the appearance that all its scenes share;
`rng` is seeded by the scene, and adds the variation within the class.
"""
