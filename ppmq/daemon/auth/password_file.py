"""Reads a PasswordFile, as `mosquitto_passwd` writes it, and checks passwords against its hashes."""

import hashlib
import hmac
import re
from base64 import b64decode

from msgspec import Struct

from ppmq.config.errors import ConfigError
from ppmq.config.users import check_user_name
from ppmq.protocol.errors import quoted

_FILE_BYTES = 16 << 20
_SALT = r"(?P<salt>(?:[A-Za-z0-9+/]{4})+(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?)"
# Mosquitto 1 writes $6$, which is one round of SHA-512, and Mosquitto 2.0 writes $7$, which is PBKDF2.
_SHA512 = re.compile(rf"\$(?:6|7\$(?P<rounds>[1-9][0-9]{{0,6}}))\${_SALT}\$(?P<digest>[A-Za-z0-9+/]{{86}}==)")
_ARGON2 = re.compile(r"\$argon2id\$v=19\$m=[0-9]{1,6},t=[0-9]{1,2},p=[0-9]{1,2}(\$[A-Za-z0-9+/]{11,}){2}")


class FileHash(Struct, frozen=True):
    text: str

    def matches(self, password: str) -> bool:
        secret = password.encode()
        if (found := _SHA512.fullmatch(self.text)) is None:
            return _matches_argon2(self.text, secret)
        salt = b64decode(found["salt"])
        if found["rounds"]:
            digest = hashlib.pbkdf2_hmac("sha512", secret, salt, int(found["rounds"]))
        else:
            digest = hashlib.sha512(secret + salt).digest()
        return hmac.compare_digest(digest, b64decode(found["digest"]))


def read_password_file(path: str) -> dict[str, FileHash]:
    """Return each user's hash, or raise ConfigError. That never quotes a line, which may hold a password."""
    try:
        with open(path, "rb") as file:
            content = file.read(_FILE_BYTES + 1)
        if len(content) > _FILE_BYTES:
            raise ConfigError(f"PasswordFile: {path} is larger than {_FILE_BYTES >> 20} MiB")
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"PasswordFile: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"PasswordFile: {path} is not UTF-8 text") from None
    hashes: dict[str, FileHash] = {}
    for number, line in enumerate(map(str.strip, re.split("\r\n?|\n", text)), 1):
        if line and not line.startswith("#"):
            try:
                name, hashed = _entry(line)
                if name in hashes:
                    raise ValueError(f"user {quoted(name)} is there twice")
            except ValueError as error:
                raise ConfigError(f"{path}:{number}: {error}") from None
            hashes[name] = hashed
    return hashes


def _entry(line: str) -> tuple[str, FileHash]:
    name, _, hashed = map(str.strip, line.partition(":"))
    if not (_SHA512.fullmatch(hashed) or _ARGON2.fullmatch(hashed)):
        raise ValueError(
            "expected NAME:HASH, as mosquitto_passwd writes it; "
            "if the whole file has plain passwords, `mosquitto_passwd -U` hashes them"
        )
    check_user_name(name)
    return name, FileHash(hashed)


def _matches_argon2(text: str, secret: bytes) -> bool:
    """Mosquitto 2.1 may write these. The library is loaded only for a file that has one."""
    from argon2 import Type, exceptions, low_level

    try:
        return low_level.verify_secret(text.encode(), secret, Type.ID)
    except exceptions.VerificationError:
        return False
