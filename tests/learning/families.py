"""One data set that suits every family, and the arguments that fit each to it."""

import numpy as np
import pandas as pd

import gmeest

FAMILIES = {
    "selection": {"formula": "seen ~ x1", "selection": "s ~ x1 + z"},
    "latent": {"formula": "seen ~ x1", "selection": "s ~ x1 + z", "estimator": "latent"},
    "choice": {"formula": "job ~ x1", "model": "ChoiceGME"},
    "censored": {"formula": "spent ~ x1", "model": "CensoredGME", "lower": 0},
    "instruments": {"formula": "y ~ x1 + [e ~ z + z2]", "model": "IVGME"},
    "system": {"formula": {"a": "y ~ x1 + e", "b": "y2 ~ x1"}, "model": "SystemGME"},
    "panel": {"formula": "y ~ x1 + e", "absorb": "firm"},
}


def get_family_arguments(family):
    options = FAMILIES[family]
    return options | ({"model": getattr(gmeest, options["model"])} if "model" in options else {})


def simulate_families(rng, size, change=0.0):
    """``change`` adds to the slope of x1 in every outcome."""
    x1, z, z2, u, v, w = rng.normal(size=(6, size))
    index = 0.5 + (0.5 + change) * x1
    e = z + z2 / 2 + v
    selected = 0.3 + x1 / 2 + z + v > 0
    utilities = np.column_stack([0 * x1, index, -x1 / 2]) + rng.gumbel(size=(size, 3))
    columns = {"y": index + e + u + v / 2, "y2": index + u + w, "spent": np.maximum(index + u, 0)}
    columns |= {"seen": np.where(selected, index + u + v / 2, np.nan), "job": utilities.argmax(axis=1)}
    return pd.DataFrame(columns).assign(x1=x1, z=z, z2=z2, e=e, s=selected, firm=rng.integers(5, size=size))
