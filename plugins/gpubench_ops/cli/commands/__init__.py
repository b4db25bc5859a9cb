"""The subcommands. A module in here sets `COMMAND`, and imports what is heavy inside its `run`."""
