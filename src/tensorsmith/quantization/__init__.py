"""Schemes that spread one weight over several tensors."""
