"""Nonlinear regressions, systems and calibration, with the parameters on supports."""
