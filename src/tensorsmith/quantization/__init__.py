"""Schemes that spread one weight over several tensors: finding, decoding and encoding them."""
