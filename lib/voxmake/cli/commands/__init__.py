"""The subcommands of `voxmake`. They import their dependencies lazily, so that --help is fast."""
