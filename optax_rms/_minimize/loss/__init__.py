"""Traces the user's function, and calls it on a vector of weights, on the host or under jit."""
