"""Functions from one model to another. None of them reads a tensor."""
