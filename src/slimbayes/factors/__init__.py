"""`Factors`: the sparse factor model."""
