"""Candidate causal orders from a square factor model."""
