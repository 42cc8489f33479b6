"""The commands, apart from their arguments, which are slower to import."""

# Each has a module of its name, with `add_arguments(parser)` and `run(options) -> exit status`.
COMMANDS = {
    "inspect": "List a checkpoint's tensors and metadata.",
    "show": "Print part of one tensor, with a histogram.",
    "convert": "Write a checkpoint in another format or dtype.",
    "merge": "Average checkpoints, or merge models by a recipe.",
    "diff": "Compare two checkpoints, and explain how they differ.",
    "verify": "Read a checkpoint through, and list its faults.",
    "generate": "Write test tensors in any format.",
}
