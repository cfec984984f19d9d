"""Which annotated shapes form one instance."""

import numpy as np

from pcnet_jax.data.formats.shapes import Shape, build_instances


def test_overlapping_or_grouped_shapes_merge_but_touching_shapes_do_not():
    def make_square(left, group=None):
        return Shape(1, "polygon", np.array([[0, 0], [9, 0], [9, 9], [0, 9.0]]) + np.array([left, 0]), None, group)

    instances = build_instances(
        [make_square(0), make_square(10), make_square(30), make_square(35), make_square(50, 7), make_square(70, 7)],
        (20, 90),
    )
    assert [instance.area for instance in instances] == [100, 100, 150, 200]
