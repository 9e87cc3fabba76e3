"""Estimation of the gains' weights from rows or from stated moments."""
