"""Sharing memory with other libraries, in both directions."""
