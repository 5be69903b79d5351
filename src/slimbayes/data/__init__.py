"""Validation and standardisation of tables and per-row arguments."""
