"""The measurements behind the documentation: `uv run python -m benchmarks --help`."""
