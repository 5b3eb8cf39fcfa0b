"""Secrets can stay out of the config: ${NAME} is an environment variable, and ${file:PATH} is a file.

They are looked up only by the program that needs them, so other readers of the config need no access.
"""

import os
import re
from collections.abc import Callable
from functools import partial
from urllib.parse import quote

from ppmq.protocol.errors import quoted

REFERENCE = re.compile(r"\$\{(?:file:(?P<path>/[^}\0]+)|(?P<variable>[A-Za-z_][A-Za-z0-9_]*))\}")
_FILE_BYTES = 64 << 10


def resolve(text: str, escape: Callable[[str], str] = str) -> str:
    """Fill in the text's secrets. A ValueError names the reference, and never quotes the text."""
    check(text)
    return REFERENCE.sub(lambda reference: escape(_look_up(reference)), text)


def check(text: str) -> None:
    if "${" in REFERENCE.sub("", text):
        raise ValueError("a secret is written as ${VARIABLE} or ${file:/absolute/path}")


def resolve_url(text: str) -> str:
    """Fill in a URL's secrets, or raise ValueError. Secret credentials need no escaping."""
    credentials, rest = _split_url(text)
    return resolve(credentials, partial(quote, safe="")) + resolve(rest)


def sample_url(text: str) -> str | None:
    """Return the URL with stand-ins for secret credentials, or None if more than those is secret."""
    check(text)
    credentials, rest = _split_url(text)
    return None if REFERENCE.search(rest) else REFERENCE.sub("secret", credentials) + rest


def _split_url(text: str) -> tuple[str, str]:
    """Split the URL after the @ that ends the credentials. An @ in a secret file's path does not count."""
    masked = REFERENCE.sub(lambda reference: "x" * len(reference[0]), text)
    end = masked.rfind("@") + 1
    return text[:end], text[end:]


def _look_up(reference: re.Match[str]) -> str:
    if name := reference["variable"]:
        if name not in os.environ:
            raise ValueError(f"the environment variable {name} is not set")
        return os.environ[name]
    path = reference["path"]
    try:
        with open(path, "rb") as file:
            content = file.read(_FILE_BYTES + 1)
        if len(content) > _FILE_BYTES:
            raise ValueError(f"{quoted(path)} is too long for a secret")
        return content.decode().rstrip("\r\n")
    except OSError as error:
        raise ValueError(f"cannot read {quoted(path)}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{quoted(path)} is not UTF-8 text") from None
