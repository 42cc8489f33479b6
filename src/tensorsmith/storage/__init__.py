"""Bytes at an offset, and the publishing of new files. Nothing here knows about tensors."""
