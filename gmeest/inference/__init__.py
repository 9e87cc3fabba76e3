"""Covariances, resampling and tests of an estimate, on arrays."""
