"""Compiled loops of the heat bath, which is a Gibbs sampler.

Every sampler takes ``(model, groups, states, lower, upper, temperatures, thin, random_scan, out, rng)``:

- ``groups[i]`` is CONTINUOUS, TWO_VALUED, or the index of a dummy set in which exactly one dummy is 1.
- ``states[row, chain]`` is a point. It is updated in place, with one sweep for each temperature.
- A coordinate is free where ``lower[row] < upper[row]``, and clamped elsewhere. Under a concave quadratic
  harmony its limits may be infinite.
- ``out[cell, chain]`` receives every ``thin``-th of the last sweeps, for each free (row, coordinate) in turn.

A sweep at temperature zero ascends to a local maximum.
"""

CONTINUOUS = -2
TWO_VALUED = -1
