"""The step and its parts. Nothing here knows of NumPyro."""
