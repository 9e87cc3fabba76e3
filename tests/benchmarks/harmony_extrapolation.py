"""The default harmony agent on held-out rows that lie outside the observed range.

python -m tests.benchmarks.harmony_extrapolation [frame ...]
"""

import sys
import warnings

import numpy as np
import pandas as pd
from scipy import stats

from gmeest import GMEWarning, HarmonyAgent
from tests.benchmarks.harmony_real import COLUMNS, load_frame

HELD_OUT_FRACTIONS = (0.03, 0.2)
QUERY_COUNT = 100


def predict_ols(train: pd.DataFrame, known: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return each missing value's OLS prediction from its row, and the half-width of its 90% interval."""
    center = train.mean().to_numpy()
    scale = train.std().replace(0, 1).to_numpy()
    rows = (train.to_numpy() - center) / scale
    predictions = (known.to_numpy() - center) / scale
    widths = np.zeros(known.shape)
    patterns = known.isna().to_numpy()
    for is_missing in np.unique(patterns, axis=0):
        row_mask = (patterns == is_missing).all(axis=1)
        inverse = np.linalg.pinv(rows[:, ~is_missing], 1e-6)
        regressors = predictions[np.ix_(row_mask, ~is_missing)]
        slopes = inverse @ rows[:, is_missing]
        degrees_of_freedom = len(rows) - 1 - np.count_nonzero(~is_missing)
        variances = (
            np.sum((rows[:, is_missing] - rows[:, ~is_missing] @ slopes) ** 2, axis=0) / degrees_of_freedom
        )
        leverage = 1 / len(rows) + np.sum((regressors @ inverse) ** 2, axis=1, keepdims=True)
        predictions[np.ix_(row_mask, is_missing)] = regressors @ slopes
        widths[np.ix_(row_mask, is_missing)] = stats.t.ppf(0.95, degrees_of_freedom) * np.sqrt(
            variances * (1 + leverage)
        )
    return center + scale * predictions, scale * widths


def evaluate_extrapolation(frame: pd.DataFrame, name: str, fraction: float) -> dict:
    """Hold out the rows with a column's greatest values. Ask with it known, and others hidden at random."""
    rng = np.random.default_rng(0)
    is_held_out = frame[name] > frame[name].quantile(1 - fraction)
    train = frame[~is_held_out]
    test = frame[is_held_out].sample(QUERY_COUNT, replace=True, random_state=rng)
    is_hidden = rng.random(test.shape) < rng.choice([0.2, 0.5, 0.9], (QUERY_COUNT, 1))
    is_hidden &= frame.columns != name
    # A column that shows two values in the rows kept would be taken for a dummy.
    kinds = {c: "linear" for c in frame if train[c].nunique() < 3 < frame[c].nunique()}
    beliefs = HarmonyAgent(train, kinds=kinds).fit(rng=rng)
    known = test.mask(is_hidden)
    truth = test.to_numpy()
    agent_predictions = beliefs.expect(known, rng=rng, draws=100, progress=False).to_numpy()
    interval = beliefs.interval(known, rng=rng, draws=400, progress=False).to_numpy()
    ols_predictions, width = predict_ols(train, known)
    is_scored = is_hidden & (frame.nunique() > 2).to_numpy()
    errors = [
        np.linalg.norm((prediction - truth) / frame.std().to_numpy())
        for prediction in (agent_predictions, ols_predictions)
    ]
    return {
        "over OLS": errors[0] / errors[1],
        "covered": ((interval[:, ::2] <= truth) & (truth <= interval[:, 1::2]))[is_scored].mean(),
        "by OLS": (np.abs(ols_predictions - truth) <= width)[is_scored].mean(),
    }


def main(names=tuple(COLUMNS)) -> None:
    warnings.filterwarnings("ignore", ".*outside the observed range", GMEWarning)
    rows = {}
    for name in names:
        frame = load_frame(name)
        frame = frame.sample(min(len(frame), 1500), random_state=0)
        for column in frame.columns[frame.nunique() >= 15]:
            for fraction in HELD_OUT_FRACTIONS:
                if frame[column].quantile(1 - fraction) < frame[column].max():
                    rows[name, column, fraction] = evaluate_extrapolation(frame, column, fraction)
    table = pd.DataFrame.from_dict(rows, orient="index")
    print(table.nlargest(10, "over OLS").round(2).to_string(), end="\n\n")
    print(table.groupby(level=2).describe(percentiles=[0.5, 0.95]).T.round(3).to_string())


if __name__ == "__main__":
    main(sys.argv[1:] or tuple(COLUMNS))
