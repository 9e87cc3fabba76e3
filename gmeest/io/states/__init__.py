"""Conversions between results and their saved state, in the current format.

The module ``<kind>.py`` defines ``encode_state(results)`` and ``decode_state(state)``. `Saveable` imports it
on first use, so it may import from any layer.
"""
