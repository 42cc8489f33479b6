"""Checkpoints that training leaves in pieces, one part for each rank. Each reader gives whole tensors."""
