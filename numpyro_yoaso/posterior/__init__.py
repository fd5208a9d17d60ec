"""What follows from a fit: draws, chains and predictions."""
