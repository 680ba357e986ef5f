"""Compensated rounding for half-precision weights."""
