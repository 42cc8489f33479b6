"""Bytes at an offset. Nothing here writes output, or knows about tensors."""
