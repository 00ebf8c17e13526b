"""Our few statistics, against scipy's."""

import numpy as np
import pytest
from scipy import optimize, stats

from emdr2_hf.evaluation.statistics import chance_of_at_least, interval, logistic_regression, paired


@pytest.mark.parametrize("count", [2, 3, 4, 5, 30, 501, 4000])
def test_intervals_and_paired_tests_are_scipys(count):
    random = np.random.default_rng(count)
    ours, theirs = random.uniform(0.45, 0.55, (2, count))
    test = stats.ttest_rel(ours, theirs)
    assert paired(ours, theirs, binary=False)["p"] == pytest.approx(test.pvalue)
    assert paired(ours, theirs, binary=False)["interval"] == pytest.approx(list(test.confidence_interval()))

    ours, theirs = random.random((2, count)).round()
    ours[0], theirs[0] = 1, 0
    wins, differing = int((ours > theirs).sum()), int((ours != theirs).sum())
    assert paired(ours, theirs, binary=True)["p"] == pytest.approx(stats.binomtest(wins, differing).pvalue)
    for right in (0, int(ours.sum()), count):
        wilson = stats.binomtest(right, count).proportion_ci(method="wilson")
        assert interval([1] * right + [0] * (count - right), binary=True) == pytest.approx(list(wilson))
        assert chance_of_at_least(right, count, 0.7) == pytest.approx(stats.binom.sf(right - 1, count, 0.7))


@pytest.mark.parametrize("seed", range(40))
def test_a_regression_with_floors_finds_scipys_optimum(seed):
    random = np.random.default_rng(seed)
    table = random.normal(size=(60, 8)) + 3 * random.normal(size=(60, 1))  # the signals overlap, as real ones do
    labels = (table @ random.normal(size=8) + random.normal(size=60) > 0).astype(float)
    counts, offsets, lowest = random.random(60), 3 * random.normal(size=60), -random.random(8).round()

    def loss(values):
        logits = (table - table.mean(0)) @ values[:-1] + values[-1] + offsets
        pull = ((values[:-1] * table.std(0)) ** 2).sum() + 1e-3 * values[-1] ** 2
        return counts @ (np.logaddexp(0, logits) - labels * logits) + pull / 2

    bounds = [(floor, None) for floor in [*lowest, None]]
    best = optimize.minimize(loss, np.zeros(9), bounds=bounds, method="L-BFGS-B", tol=1e-13).x
    weights, bias = logistic_regression(table, labels, counts, offsets, lowest)
    assert [*weights, bias + weights @ table.mean(0)] == pytest.approx(best, abs=1e-3)
