"""The `nbkit` commands. Each module has `add_arguments(parser)` and `run(args) -> status`."""
