"""Encoding of the user's columns, their scales and bounds, and the map to the unit box."""
