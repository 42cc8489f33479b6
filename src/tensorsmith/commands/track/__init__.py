"""Following each tensor through the checkpoints of a training run."""
