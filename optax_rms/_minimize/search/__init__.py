"""Runs a rule in rounds, each of which ends with a check of its point."""
