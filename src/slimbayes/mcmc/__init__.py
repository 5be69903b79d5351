"""The chain driver, convergence diagnostics and parallel execution."""
