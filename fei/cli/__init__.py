"""The `fei` command line. `app` registers the modules of `commands`, and turns errors into exit codes."""

from fei.cli.app import main

__all__ = ["main"]
