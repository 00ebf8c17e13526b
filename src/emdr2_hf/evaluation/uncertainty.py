"""How much of a score, or of a difference between two, may be the luck of the questions."""

from collections.abc import Sequence

import numpy as np


def interval(values: Sequence[float], binary: bool) -> list[float]:
    """The 95% interval of the mean of scores from 0 to 1: Wilson's for right or wrong, else Student's."""
    from scipy import stats  # it takes a second to import

    if binary:
        return [float(end) for end in stats.binomtest(round(sum(values)), len(values)).proportion_ci(method="wilson")]
    return _student(np.array(values), 0.0)


def paired(ours: Sequence[float], theirs: Sequence[float], binary: bool) -> dict[str, float | list[float]]:
    """The mean difference on the same questions, its 95% interval, and a two-sided p: McNemar's exact, or Student's."""
    from scipy import stats

    gaps = np.subtract(ours, theirs)
    if not gaps.any():
        p = 1.0
    elif binary or not np.ptp(gaps):
        p = stats.binomtest(int((gaps > 0).sum()), int((gaps != 0).sum())).pvalue
    else:
        p = stats.ttest_1samp(gaps, 0).pvalue
    return {"difference": float(gaps.mean()), "interval": _student(gaps, -1.0), "p": float(p)}


def _student(values: np.ndarray, lowest: float) -> list[float]:
    from scipy import stats

    if len(values) < 2:
        return [lowest, 1.0]
    reach = stats.t.ppf(0.975, len(values) - 1) * values.std(ddof=1) / len(values) ** 0.5
    return [float(max(lowest, values.mean() - reach)), float(min(1.0, values.mean() + reach))]
