"""PyTorch's optimizers, and those of timm and Stable-Baselines3."""
