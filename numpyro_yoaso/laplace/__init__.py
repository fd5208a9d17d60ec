"""From a density to a map: starts, modes, sparse precisions and the transport map."""
