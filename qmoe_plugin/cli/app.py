"""The `qmoe` command: its subcommands, and how errors reach the user."""

import importlib.metadata
import sys
from typing import Annotated

import typer

from qmoe_plugin.cli.showing import printable

COMMANDS = ("convert", "inspect", "compare", "bench", "tune", "doctor")

app = typer.Typer(
    help="Convert, inspect and measure quantized Mixture-of-Experts models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"qmoe {importlib.metadata.version('qmoe')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


for command in COMMANDS:
    app.command(command)(getattr(importlib.import_module(f"qmoe_plugin.cli.{command}"), command))


def main() -> None:
    try:
        app()
    except MemoryError:
        sys.exit("qmoe: out of memory")
    except (ValueError, OSError) as error:
        from qmoe_kernels import QmoeError

        if not isinstance(error, QmoeError | OSError):
            raise
        sys.exit(f"qmoe: {printable(' '.join(str(error).splitlines()))}")


if __name__ == "__main__":
    main()
