"""Formulas in patsy's language. Every use of patsy is in this folder.

patsy parses a formula, chooses each term's contrasts and supplies the cubic splines. The terms are evaluated
and multiplied out here, because patsy does not take pandas' nullable types, cannot save its fitted state,
and cannot add a level that first occurs in a later sample.
"""
