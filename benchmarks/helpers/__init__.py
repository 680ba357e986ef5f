"""The problems, the peers and the timing that the benchmarks share."""
