"""Running and timing a model, and reading its answer."""
