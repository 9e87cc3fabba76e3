"""Chains of samples: their state, the update step, and resampling by replay."""
