"""Finding a checkpoint's files, and reading its settings and its tensors."""
