"""The `mir-graph` command. Each subcommand imports what it needs, so that `--help` is quick."""

import sys

import typer

from mir_graph.cli.bench import bench
from mir_graph.cli.generate import generate
from mir_graph.errors import MirGraphError

app = typer.Typer(
    help="Run a decode step as one CUDA graph that is captured once and rebound at every step.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (generate, bench):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="mir-graph")
    except MirGraphError as error:
        sys.exit(f"mir-graph: error: {error}")
