"""This is the command line. Each verb is imported only when it is used.

Verb V is the function `command` in ppmq/cli/V.py, or the function V in the file that `_FAMILIES` names.
"""

import os
import signal
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

import click

from ppmq.protocol.errors import Error

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

VERBS = {
    "serve": "Run the daemon.",
    "check": "Validate a config file, and say what it sets up.",
    "demo": "Scan a folder through a daemon that is killed halfway.",
    "bench": "Measure this machine.",
    "pub": "Publish messages from the arguments, or from stdin.",
    "sub": "Print a subscriber's messages, and acknowledge them.",
    "history": "Print a topic's history.",
    "watch": "Follow topics live.",
    "backup": "Save a snapshot of a running daemon.",
    "restore": "Fill an empty store from a backup.",
    "verify": "Check a store that is not in use, or a backup.",
    "salvage": "Save all that is sound in a damaged store as a backup.",
    "status": "Show what is wrong, and queues, cursors and budgets.",
    "why": "Say where a message is, and what holds it back.",
    "peek": "List a queue's waiting messages.",
    "dead": "List a queue's dead letters.",
    "redrive": "Requeue dead letters.",
    "purge": "Drop a queue's waiting messages or dead letters.",
    "pause": "Stop a queue's deliveries.",
    "resume": "Deliver from a paused queue again.",
    "declare": "Make a topic, subscriber, queue, cursor or schedule.",
    "delete": "Remove a topic, subscriber, queue, cursor or schedule.",
    "reload": "Apply an edited config without a restart.",
    "worker": "Run a ppmq.Worker.",
    "pipeline": "Check, run or reset the config's pipelines on Spark.",
    "sql": "Query topics and pipelines' tables with Spark SQL.",
    "sessions": "List MQTT sessions, or end one.",
    "bridge": "Run the config's bridges to other MQTT brokers.",
    "passwd": "Hash a password for the config's Users.",
    "completion": "Print the script for a shell's completion.",
}
_FAMILIES = {
    **dict.fromkeys(("peek", "dead", "redrive", "purge"), "queues"),
    **dict.fromkeys(("pause", "resume"), "pausing"),
    **dict.fromkeys(("declare", "delete"), "declaring"),
}


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in VERBS:
            return None
        module = import_module(f"ppmq.cli.{_FAMILIES.get(cmd_name, cmd_name)}")
        command: click.Command = getattr(module, cmd_name if cmd_name in _FAMILIES else "command")
        return command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        """Complete a verb's name without importing every verb."""
        from click.shell_completion import CompletionItem

        verbs = [
            CompletionItem(verb, help=text) for verb, text in VERBS.items() if verb.startswith(incomplete)
        ]
        return verbs + click.Command.shell_complete(self, ctx, incomplete)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(VERBS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            result = super().invoke(ctx)
            sys.stdout.flush()
            return result
        except KeyboardInterrupt:
            _die_of(signal.SIGINT)
        except BrokenPipeError:
            _die_of(signal.SIGPIPE)
        except Error as error:
            from ppmq.config.errors import ConfigError
            from ppmq.daemon.logs import as_error

            click.echo(as_error(f"ppmq: {error}"), err=True)
            ctx.exit(2 if isinstance(error, ConfigError) else 1)


def _die_of(cause: signal.Signals) -> NoReturn:
    """End as the signal would have, now that the verb has cleaned up, so that a shell's loop stops too."""
    signal.signal(cause, signal.SIG_DFL)
    signal.raise_signal(cause)
    os._exit(128 + cause)


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ppmq", message="ppmq %(version)s")
def _ppmq() -> None:
    """A persistent message daemon with priorities, dedupe and expiry."""


def main() -> None:
    _ppmq(prog_name="ppmq")
