"""RMSprop."""
