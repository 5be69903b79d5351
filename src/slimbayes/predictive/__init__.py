"""Posterior predictive densities, samples and checks."""
