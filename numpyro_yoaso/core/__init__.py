"""What every other part builds on. It imports none of them."""
