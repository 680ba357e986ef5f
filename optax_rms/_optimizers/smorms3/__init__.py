"""SMORMS3."""
