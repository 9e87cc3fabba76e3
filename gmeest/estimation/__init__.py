"""Estimators on arrays: the interface, and the linear, quadratic, likelihood and fixed-effects forms."""
