"""The view of any state: where our stages are in it, and what their buffers hold."""
