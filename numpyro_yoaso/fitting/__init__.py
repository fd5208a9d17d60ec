"""From a step to a fit: the plan, the loop, starts and stopping."""
