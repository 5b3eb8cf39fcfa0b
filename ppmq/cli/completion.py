"""`ppmq completion` prints the script for a shell's completion."""

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

_SHELLS = {shell.name: shell for shell in (BashComplete, ZshComplete, FishComplete)}


@click.command("completion")
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def command(ctx: click.Context, shell: str) -> None:
    """Print the script by which a shell completes verbs, options, topics and subscribers.

    \b
    Examples:
      eval "$(ppmq completion bash)"
      ppmq completion fish > ~/.config/fish/completions/ppmq.fish
    """
    click.echo(_SHELLS[shell](ctx.find_root().command, {}, "ppmq", "_PPMQ_COMPLETE").source())
