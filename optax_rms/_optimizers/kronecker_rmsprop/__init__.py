"""Kronecker RMSprop."""
