"""Non-linear conditional distributions of a variable given its parents."""
