"""The `trustlora` command. Commands import torch only when run, so that --help is quick."""

import logging
import sys
from typing import Annotated

import typer

from trustlora import __version__
from trustlora.cli.adapt import adapt
from trustlora.cli.backup import backup, restore
from trustlora.cli.calibrate import calibrate
from trustlora.cli.check import check
from trustlora.cli.demo import demo
from trustlora.cli.evaluate import evaluate
from trustlora.cli.fit import fit
from trustlora.cli.loop import certify, export, improve
from trustlora.cli.merge import merge
from trustlora.cli.output import say
from trustlora.cli.predict import predict
from trustlora.cli.serve import serve
from trustlora.cli.versions import promote, push, rollback
from trustlora.errors import TrustLoraError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    serve,
    demo,
    predict,
    fit,
    adapt,
    merge,
    calibrate,
    evaluate,
    export,
    improve,
    certify,
    push,
    promote,
    rollback,
    check,
    backup,
    restore,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """Classify images, and accept or reject each answer.

    Each option is also a variable: --state-dir is TRUSTLORA_STATE_DIR.
    """


def main() -> None:
    """Runs the command line. An expected error becomes one line on stderr and exit status 1."""
    logging.basicConfig(format="%(levelname)s: %(message)s", level=logging.WARNING)
    try:
        app(prog_name="trustlora")
    except (TrustLoraError, OSError) as error:
        say(f"Error: {' '.join(str(error).splitlines())}")
        sys.exit(1)
