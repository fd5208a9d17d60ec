"""The only reader of a model: its arguments, sites, density and faults."""
