"""Secrets can stay out of the config: ${NAME} is an environment variable, and ${file:PATH} is a file.

They are looked up only by the program that needs them, so other readers of the config need no access.
"""

import os
import re
from collections.abc import Callable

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
