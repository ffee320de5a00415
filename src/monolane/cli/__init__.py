"""The `monolane` command. Each subcommand imports torch only once it runs."""

import functools
import importlib.metadata
import io
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import typer

from monolane.cli.bench import bench
from monolane.cli.chat import chat
from monolane.cli.check import check
from monolane.cli.estimate import estimate
from monolane.cli.generate import generate
from monolane.cli.serve import EPILOG, ServeCommand, serve
from monolane.cli.terminal import complain
from monolane.errors import MonolaneError


def _ending_cleanly(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**values: Any) -> None:
        try:
            command(**values)
        except MonolaneError as error:
            complain(error)
            raise typer.Exit(1) from None
        except KeyboardInterrupt:
            print(file=sys.stderr, flush=True)
            _leave(signal.SIGINT)
        except BrokenPipeError:
            _leave(signal.SIGPIPE)
        except OSError as error:  # a full disk behind standard output, say
            complain(MonolaneError(error))
            raise typer.Exit(1) from None

    return run


def _leave(cause: signal.Signals) -> NoReturn:
    """Exits as shells expect after this signal. An orderly exit would wait for a download or a prefill to end."""
    os._exit(128 + cause)


app = typer.Typer(
    help="Runs a language model inside one persistent GPU kernel.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (generate, chat, serve, bench, check, estimate):
    _register = app.command(cls=ServeCommand, epilog=EPILOG) if _command is serve else app.command()
    _register(_ending_cleanly(_command))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"monolane {importlib.metadata.version('monolane')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal that cannot show a character must not end the answer
    app(prog_name="monolane")
