"""Types, arithmetic, checks on arguments and work on trees, for every other layer."""
