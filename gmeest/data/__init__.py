"""Conversion of DataFrames, arrays and formulas to labelled arrays. Only `formula` imports patsy."""
