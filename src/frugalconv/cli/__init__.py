"""The command line: argument parsing and printing. Each command is one library call."""

from frugalconv.cli.commands import main

__all__ = ["main"]
