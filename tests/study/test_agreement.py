import numpy as np
import pytest
from scipy import stats

from harness.config.catalogue import CATALOGUE
from harness.judge.agreement import count_concordant_pairs, describe_rank_correlation, get_published_effect


def test_concordant_fraction_equals_kendalls_tau():
    first, second = np.random.default_rng(0).normal(size=(2, 12))
    concordant_count, pair_count = count_concordant_pairs(dict(enumerate(first)), dict(enumerate(second)) | {99: 0.0})
    assert pair_count == 66
    assert 2 * concordant_count / pair_count - 1 == pytest.approx(stats.kendalltau(first, second).statistic)


def test_rank_correlation_leaves_out_failed_and_unpublished_attentions():
    published = {name: effect for name in CATALOGUE if (effect := get_published_effect(name)) is not None}
    opposite = {name: -effect for name, effect in published.items()} | {"linear": np.inf, "mine": 5.0}
    (sentence,) = describe_rank_correlation(opposite)
    assert sentence.startswith(f"Over {len(published) - 1} attentions") and "is -1.00 " in sentence
    assert describe_rank_correlation({"linear": 1.0}) == []
