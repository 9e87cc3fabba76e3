"""Generalized linear models: counts, probit, fractions and positive outcomes."""
