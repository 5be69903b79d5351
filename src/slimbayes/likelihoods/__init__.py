"""Noise distributions and the likelihood of each column type."""
