"""Runs any rule over trees of parameters, whatever storage its buffers are in."""
