"""How well two experiments agree on the order of attentions. Each maps a name to a loss minus the baseline's."""

from collections.abc import Mapping
from itertools import combinations
from statistics import median

import numpy as np
lazy from scipy import stats

from harness.config.catalogue import PUBLISHED

MIN_CORRELATED_COUNT = 8


def get_published_effect(name: str) -> float | None:
    """The median over the comparable sources in catalogue.toml."""
    sources = PUBLISHED[name]["sources"] if name in PUBLISHED else []
    effects = [effect for source in sources if "excluded" not in source for effect in source["effects"]]
    return median(effects) if effects else None


def describe_rank_correlation(differences: Mapping[str, float]) -> list[str]:
    """Spearman's correlation with the published effects. Its interval is a bootstrap over the attentions."""
    pairs = [(difference, get_published_effect(name)) for name, difference in differences.items()]
    measured, published = (
        np.array([pair for pair in pairs if pair[1] is not None and pair[0] < np.inf]).reshape(-1, 2).T
    )
    if len(measured) < MIN_CORRELATED_COUNT:
        return []

    def compute_correlation(a: np.ndarray, b: np.ndarray) -> float:
        return float(stats.spearmanr(a, b).statistic)

    bootstrap = stats.bootstrap(
        (measured, published), compute_correlation, paired=True, n_resamples=2000, method="percentile", rng=0
    )
    low, high = bootstrap.confidence_interval
    return [
        f"Over {len(measured)} attentions of the catalogue, the rank correlation with the published effects is "
        f"{compute_correlation(measured, published):.2f} (95% interval {low:.2f} to {high:.2f})."
    ]


def count_concordant_pairs(first: Mapping[str, float], second: Mapping[str, float]) -> tuple[int, int]:
    """The pairs of attentions that both put in the same order, and all pairs that both have. A tie is discordant."""
    pairs = list(combinations(first.keys() & second.keys(), 2))
    return sum((first[a] - first[b]) * (second[a] - second[b]) > 0 for a, b in pairs), len(pairs)
