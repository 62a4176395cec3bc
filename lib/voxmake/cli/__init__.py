"""The `voxmake` command: its subcommands, and the logic that only they use."""
