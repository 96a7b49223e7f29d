"""The `andon` command. Each subcommand parses, calls the library and renders."""

import errno
import os
import sys
from importlib import import_module
from signal import SIGTERM
from signal import signal as on_signal

# Name: (module, panel in --help). The module has a function or a Typer of the same name. Only the
# one that is asked for is imported, so that `andon stop` starts fast.
COMMANDS = {
    "stop": ("stop", "Stop"),
    "receipt": ("stop", "Stop"),
    "resume": ("resume", "Stop"),
    "scopes": ("scopes", "Stop"),
    "log": ("scopes", "Stop"),
    "drill": ("drill", "Stop"),
    "run": ("run", "Stop"),
    "budget": ("budget", "Money"),
    "usage": ("usage", "Money"),
    "price": ("price", "Money"),
    "status": ("status", "See"),
    "dismiss": ("status", "See"),
    "audit": ("audit", "See"),
    "watch": ("watch", "See"),
    "witness": ("witness", "See"),
    "web": ("web", "See"),
    "worker": ("worker", "Jobs"),
    "enqueue": ("enqueue", "Jobs"),
    "jobs": ("jobs", "Jobs"),
    "why": ("jobs", "Jobs"),
    "schedules": ("schedules", "Jobs"),
    "limit": ("limit", "Jobs"),
    "signal": ("signal", "Jobs"),
    "approve": ("signal", "Jobs"),
    "demo": ("demo", "Set up"),
    "dev": ("dev", "Set up"),
    "migrate": ("migrate", "Set up"),
    "grant": ("migrate", "Set up"),
    "token": ("token", "Set up"),
}


def main() -> None:
    # The first process of a container never gets a signal that it has no handler for.
    if os.getpid() == 1:
        on_signal(SIGTERM, lambda number, _: sys.exit(128 + number))
    if sys.argv[1:2] == ["stop"]:
        import_module("andon.cli.stop").stop_at_once(sys.argv[2:])
    if sys.argv[1:] == ["--version"]:
        print("andon", import_module("importlib.metadata").version("andon"))
        return

    import typer

    from andon.cli.common import fail
    from andon.errors import AndonError

    cli = typer.Typer(
        help="A job queue, a stop button and budgets for autonomous workers and AI agents.",
        # Without one, Typer would take a lone subcommand for the whole program.
        callback=lambda: None,
        context_settings={"help_option_names": ["--help", "-h"]},
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for name in [name for name in sys.argv[1:2] if name in COMMANDS] or COMMANDS:
        module, panel = COMMANDS[name]
        command = getattr(import_module(f"andon.cli.{module}"), name)
        if isinstance(command, typer.Typer):
            cli.add_typer(command, name=name, rich_help_panel=panel)
        else:
            settings = getattr(command, "context_settings", None)
            cli.command(name, rich_help_panel=panel, context_settings=settings)(command)
    try:
        cli(prog_name="andon")
    except AndonError as error:
        fail(error)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        fail(AndonError(f"a disk of this machine is full ({error}). Free some space on it."))
