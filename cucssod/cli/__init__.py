"""The command line: Typer commands and Rich output, with no logic of its own."""
