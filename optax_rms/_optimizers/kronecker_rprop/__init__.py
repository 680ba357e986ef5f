"""Kronecker Rprop. Its formulas and its guards are those of `matrix_rprop`, on more blocks."""
