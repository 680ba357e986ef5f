"""One folder for each optimizer: its factories in `api.py`, and its formulas beside them."""
