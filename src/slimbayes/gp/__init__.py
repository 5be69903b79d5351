"""Gaussian-process priors for factors over time or space."""
