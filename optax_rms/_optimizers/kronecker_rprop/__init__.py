"""Kronecker Rprop."""
