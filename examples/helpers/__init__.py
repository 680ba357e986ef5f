"""What the examples share: data, models, a training loop and a way to report."""
