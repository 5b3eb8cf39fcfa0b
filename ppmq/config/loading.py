"""This module finds, reads and checks the config."""

from pathlib import Path
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ppmq.config import document
from ppmq.config.consistency import doubts, faults
from ppmq.config.converter import Converter
from ppmq.config.errors import ConfigError, Mistake, did_you_mean
from ppmq.config.locations import default_data_path, default_socket, find_config
from ppmq.config.settings import Settings
from ppmq.protocol.errors import quoted

__all__ = ["ConfigError", "Loaded", "choose", "load"]

_T = TypeVar("_T")
_NOTES = 5  # An error is shown with up to this many warnings.


class Loaded(Struct, frozen=True):
    settings: Settings
    warnings: list[str]
    path: Path | None  # None means that there is no file, and the settings are the defaults.


def load(path: Path | None) -> Loaded:
    """Read this file, or else the first of the usual ones. Raise ConfigError if it cannot be used."""
    path = find_config(path)
    if path is None:
        settings = Settings(default_socket(), default_data_path(), socket_mode=0o600, auto_create=True)
        return Loaded(settings, [], None)
    converter = Converter(path.absolute().parent)
    try:
        settings = _read(path, converter)
    except Mistake as mistake:
        # An ignored key is often the cause: with `Subscriber:` for `Subscribers:`, every name is unknown.
        notes = [f"\n{warning.in_file(path)}" for warning in converter.warnings[:_NOTES]]
        raise ConfigError(mistake.in_file(path) + "".join(notes)) from None
    warnings = converter.warnings + [Mistake(why, converter.line(place)) for place, why in doubts(settings)]
    return Loaded(settings, [warning.in_file(path) for warning in warnings], path)


def choose(loaded: Loaded, kind: str, known: dict[str, _T], names: tuple[str, ...]) -> list[_T]:
    """Return the named pipelines or bridges, or without names all of them. Raise ConfigError for a lack."""
    if loaded.path is None:
        raise ConfigError(f"{kind}s are defined in a config file; name one with --config")
    if not known:
        raise ConfigError(f"{loaded.path} has no {kind.title()}s")
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or f"; it has {', '.join(known)}"
            raise ConfigError(f"{loaded.path} has no {kind} {quoted(name)}{hint}")
    return [known[name] for name in dict.fromkeys(names or known)]


def _read(path: Path, converter: Converter) -> Settings:
    root = document.compose(document.read(path))
    settings = converter.convert(root, Settings, {"server_socket": "", "data_path": default_data_path()})
    if not settings.server_socket:
        settings = replace(settings, server_socket=default_socket())
    for place, cause in faults(settings):
        raise Mistake(cause, converter.line(place))
    return settings
