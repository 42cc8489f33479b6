"""Values and arithmetic that every other package uses: no tensor data, and no I/O."""
