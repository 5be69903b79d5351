"""Figures, the text summary and the HTML report."""
