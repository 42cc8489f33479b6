"""Merging several models into one, as a Recipe says."""
