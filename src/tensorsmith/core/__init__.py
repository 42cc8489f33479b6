"""Scope, Source, Tensor, Checkpoint and the executor that streams tensors in chunks."""
