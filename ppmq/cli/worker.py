"""`ppmq worker` runs a ppmq.Worker. `ppmq sub --exec` is a worker too, whose handler is a program."""

import os
import shutil
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

import click

from ppmq.cli.options import Duration, endpoint_options, reach
from ppmq.client.endpoint import Endpoint
from ppmq.client.worker.config import WorkerConfig
from ppmq.client.worker.decorator import Handler
from ppmq.client.worker.program import run_program
from ppmq.client.worker.supervisor import Supervisor
from ppmq.protocol.errors import quoted


@click.command("worker")
@click.argument("target", metavar="MODULE:NAME")
@click.option(
    "--idle",
    type=Duration(),
    help="Exit after so long without a message. Default: never, or 1m if it is socket-activated.",
)
@endpoint_options
def command(endpoint: Endpoint, target: str, idle: float | None) -> None:
    """Run a function that ppmq.Worker decorates. The module is looked for in the current folder first.

    SIGTERM or Ctrl-C lets the running handlers finish, and requeues the rest. A second one kills them.

    \b
    Examples:
      ppmq worker jobs:scan
    """
    _share_endpoint(endpoint)
    handler = _load(target)
    reach(endpoint, timeout=None).close()
    handler.run(endpoint, idle=idle)


def run_for_each(
    program: Sequence[str],
    endpoint: Endpoint,
    topic: str,
    subscriber: str,
    count: int | None,
    concurrency: int | None,
    timeout: float | None,
    idle: float | None,
) -> None:
    """Run the program for each message. A missing one is refused first, or it would fail every message."""
    if not shutil.which(program[0]):
        hint = "; for a line of shell, use --exec sh -c '...'" if " " in program[0] else ""
        raise click.UsageError(f"there is no program {quoted(program[0])}, or it is not executable{hint}")
    if timeout == 0:
        raise click.UsageError("a --timeout of 0 would stop every command; for no limit, leave it out")
    _share_endpoint(endpoint)
    reach(endpoint, timeout=None).close()
    config = WorkerConfig(topic, subscriber, concurrency or 1, timeout)
    Supervisor(config, partial(run_program, program), False, endpoint, idle, count).run()


def _share_endpoint(endpoint: Endpoint) -> None:
    """Let a handler that publishes reach the same daemon as the same user, without being told again."""
    given = click.get_current_context().params
    password_file = given["password_file"] and os.path.abspath(given["password_file"])
    variables = {"SOCKET": endpoint.address, "USER": endpoint.user, "PASSWORD_FILE": password_file}
    variables |= {"CA": endpoint.ca, "CERT": endpoint.cert}
    os.environ.update({f"PPMQ_{name}": value for name, value in variables.items() if value})


def _load(target: str) -> Handler[..., Any]:
    """Import the handler. An exception in its module keeps its traceback, which the author needs."""
    module_name, _, name = target.partition(":")
    module_name = module_name.removeprefix("./").removesuffix(".py").replace("/", ".")
    if not (name and all(module_name.split("."))):
        raise click.UsageError(f"{quoted(target)} is not MODULE:NAME, such as tasks:send or shop.tasks:send")
    sys.path.insert(0, os.getcwd())
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise click.UsageError(
            f"there is no module {quoted(module_name)} in the current folder or on Python's path"
        ) from None
    handler = getattr(module, name, None)
    if not isinstance(handler, Handler):
        others = ", ".join(other for other, value in vars(module).items() if isinstance(value, Handler))
        raise click.UsageError(
            f"module {quoted(module_name)} has no function {quoted(name)} under @ppmq.Worker(...)"
            + (f"; it has {others}" if others else "")
        )
    return handler
