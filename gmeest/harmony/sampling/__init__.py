"""Draws, expectations and completions from the heat bath."""
