"""Matrix Rprop. It is not element by element, so it does not go through the engine's `run`."""
