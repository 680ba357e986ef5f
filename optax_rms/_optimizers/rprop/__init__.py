"""Rprop, in four variants."""
