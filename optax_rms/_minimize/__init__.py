"""A whole fit: the loop, the check of its end, and the result."""
