"""Tensor and Checkpoint, as users hold them."""
