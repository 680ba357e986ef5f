"""Judges whether a point is a minimum, and says what it found."""
