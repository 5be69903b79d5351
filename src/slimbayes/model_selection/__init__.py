"""Model comparison by cross-validated predictive density."""
