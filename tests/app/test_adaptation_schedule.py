"""The conditions that start an adaptation."""

import pytest

from pcnet_jax.app.adaptation_schedule import count_pending_confirmations

ADAPTED = dict.fromkeys(range(8), frozenset("a"))


@pytest.mark.parametrize(
    ("confirmed", "adapted", "expected"),
    [
        ({0: {"a"}}, {}, 2),
        ({0: {"a", "b"}}, {}, 2),
        (ADAPTED, {}, 0),
        (ADAPTED, ADAPTED, 4),
        (ADAPTED | {8: {"a"}}, ADAPTED, 3),
        (ADAPTED | {8: set()}, ADAPTED, 0),
        (ADAPTED | {8: set(), 9: set()}, ADAPTED | {8: set()}, 0),
        (ADAPTED | {8: set()}, ADAPTED | {8: set()}, 5),
        (ADAPTED | {8: {"b"}}, ADAPTED, 0),
        (ADAPTED, ADAPTED | {8: set()}, 0),
    ],
)
def test_adaptation_starts_after_growth_negatives_new_classes_or_retractions(confirmed, adapted, expected):
    assert count_pending_confirmations(confirmed, adapted) == expected
