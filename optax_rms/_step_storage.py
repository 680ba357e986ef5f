"""Pickles of format 1 look for `Steps16` in this module."""

from optax_rms._retired import Steps16 as Steps16
