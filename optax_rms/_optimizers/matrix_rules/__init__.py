"""What matrix Rprop and Kronecker Rprop share."""
