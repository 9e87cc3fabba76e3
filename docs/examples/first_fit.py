"""Hald's cement data: 13 rows, and four ingredients whose shares add up to nearly 100.

Least squares cannot separate their effects. GME also uses the knowledge that each lies between 0 and 2.5.
"""

import pandas as pd
import statsmodels.formula.api as smf

import gmeest

cement = gmeest.datasets.load("cement")
formula = "y ~ x1 + x2 + x3 + x4"
slopes = ["x1", "x2", "x3", "x4"]
results = gmeest.GME.from_formula(formula, cement, support=dict.fromkeys(slopes, (0, 2.5))).fit()
print(results.summary(slim=True))

fits = {"GME": results, "OLS": smf.ols(formula, cement).fit()}
intervals = {name: fit.conf_int().loc[slopes].set_axis(["from", "to"], axis=1) for name, fit in fits.items()}
print("\n95% intervals, beside those of least squares:")
print(pd.concat(intervals, axis=1).round(2))
