"""The commands, apart from their arguments, which are slower to import."""

# Each has a module of its name, with `add_arguments(parser)` and `run(options) -> exit status`.
COMMANDS = {
    "inspect": "List a checkpoint's tensors and metadata.",
    "show": "Print part of one tensor, with a histogram.",
    "convert": "Write a model in another format or dtype, with an adapter merged, or quantised.",
    "merge": "Average checkpoints, or merge models by a recipe.",
    "diff": "Compare two checkpoints, and explain how they differ.",
    "verify": "Read a checkpoint through, and list its faults.",
    "track": "Follow a training run's checkpoints, and say where it went wrong.",
    "generate": "Write test tensors in any format.",
}
