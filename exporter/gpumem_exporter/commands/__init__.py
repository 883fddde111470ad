"""The subcommands, which wire sources, tracking and views together."""
