"""What both Kronecker rules stand on: a small matrix for each axis of each leaf."""
