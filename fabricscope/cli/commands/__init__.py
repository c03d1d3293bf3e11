"""One module a subcommand. Each defines `command`, and imports what is heavy only when it runs."""
