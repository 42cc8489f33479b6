"""From a model and a destination to published files: plan, write, check."""
