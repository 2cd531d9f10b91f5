"""The command line: one file a command, which parses, calls and prints."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from nnarmor.base.errors import InputError, one_line
from nnarmor.cli import (
    attack,
    build,
    compile,
    convert,
    demo,
    diagnostics,
    evaluate,
    fuzz,
    harden,
    init,
    inject,
    protect,
    run,
    train,
    verify,
)
from nnarmor.cli.common import say

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _command in (
    demo.demo,
    init.init,
    build.build,
    harden.harden,
    run.run,
    evaluate.evaluate,
    attack.attack,
    fuzz.fuzz,
    train.train,
    verify.verify,
    convert.convert,
    inject.inject,
    diagnostics.diagnostics,
    protect.protect,
    compile.compile,
):
    app.command()(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"nnarmor {version('nnarmor')}")
        raise typer.Exit


@app.callback()
def _root(
    show: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Harden a trained vision model for the field."""


def main(arguments: list[str] | None = None) -> int:
    """Returns the exit status: 0 done, 1 a demand was not met, 2 bad input."""
    # PyTorch's threads spin while they wait, which is a hundred times slower when the cores are shared.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    try:
        return app(arguments, prog_name="nnarmor", standalone_mode=False) or 0
    except InputError as error:
        say(f"error: {error}", error=True)
    except BrokenPipeError:  # the reader, such as head, has left
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        say(f"error: {one_line(error)}: check the path and its permissions.", error=True)
    except MemoryError:
        say("error: Out of memory: use smaller images (--size) or a machine with more.", error=True)
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        if not hasattr(error, "format_message"):  # Typer does not export its usage errors' base class
            raise
        if "\n" in (message := error.format_message()):  # no arguments at all: this is the help
            print(message, file=sys.stderr)
        else:
            say(f"error: {message} See --help.", error=True)
    return 2
