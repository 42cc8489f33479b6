"""The in-memory tensor library: managers, creation, operations and sparse tensors."""
