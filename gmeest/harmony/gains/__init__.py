"""Families of gains, which are the sufficient statistics of the beliefs."""
