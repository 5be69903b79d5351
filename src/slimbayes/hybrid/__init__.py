"""A causal network with latent confounders."""
