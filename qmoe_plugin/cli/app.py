"""The `qmoe` command: its subcommands, and how errors reach the user."""

import importlib
import sys

import typer

from qmoe_plugin.cli.showing import printable

COMMANDS = ("convert", "inspect", "compare", "bench", "tune", "doctor")

app = typer.Typer(
    help="Convert, inspect and measure quantized Mixture-of-Experts models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.callback()(lambda: None)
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
