"""`ppmq passwd` hashes a password for the config."""

import sys

import click

from ppmq.daemon.auth.passwords import PASSWORD_BYTES, hash_password


@click.command("passwd")
def command() -> None:
    """Hash a password, for a PasswordHash under Users.

    On a terminal it asks twice. Otherwise the password is the first line of stdin, so that
    `ppmq passwd < FILE` suits the same FILE as PPMQ_PASSWORD_FILE.

    \b
    Examples:
      ppmq passwd < password.txt
    """
    try:
        if sys.stdin.isatty():
            password = click.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)
        else:
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)  # type: ignore[union-attr]
            password = sys.stdin.readline(PASSWORD_BYTES + 1).removesuffix("\n")
        if not password:
            raise ValueError("the password is empty; give it as the first line of stdin")
        click.echo(hash_password(password).text())
    except UnicodeError:
        raise click.UsageError("the password is not UTF-8") from None
    except ValueError as error:
        raise click.UsageError(str(error)) from None
