"""The subcommands that do not train. Each module has a `Config` and a `main`."""
