"""The only reader of a model: its traced density, and the checks on its data."""
