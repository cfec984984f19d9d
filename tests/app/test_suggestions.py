"""A suggestion's instance counts and uncertainty."""

import numpy as np

from pcnet_jax.app import suggestions


def test_instance_counts_match_the_annotations_at_two_thresholds():
    logits = np.full((40, 40), -9, np.float32)
    logits[2:12, 2:12], logits[20:30, 20:30] = 5, 1
    suggestion = suggestions.build_suggestion({1: logits}, {1: "pit"}, (40, 40), {}, 1, "")
    assert [suggestion.counts[percent]["pit"] for percent in (70, 75)] == [2, 1]
    assert [len(suggestion.to_annotations(percent).instances) for percent in (70, 75)] == [2, 1]
    assert suggestion.uncertainty == 0.5


def test_an_empty_suggestion_is_less_uncertain_than_an_ambiguous_one():
    def estimate_uncertainty(peak_logit):
        logits = np.full((40, 40), -9, np.float32)
        logits[2:12, 2:12], logits[5, 5] = peak_logit - 1, peak_logit
        return suggestions.build_suggestion({1: logits}, {1: "pit"}, (40, 40), {}, 1, "").uncertainty

    assert estimate_uncertainty(-6) < estimate_uncertainty(-1) < 0.3 < 0.9 < estimate_uncertainty(2)
