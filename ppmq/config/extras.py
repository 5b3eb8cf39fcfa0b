"""This checks for the optional packages that a config needs, and says how to install them."""

import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

from ppmq.config.errors import ConfigError
from ppmq.config.settings import Settings

_PACKAGED_PREFIX = "/usr/lib/ppmq"  # The .deb has its environment here, without pip.


def how_to_install(extra: str) -> str:
    """Say how to install an extra.

    The command names a path, because the name ppmq is not ours on PyPI. A checkout that runs in place gets an
    editable install, so that it goes on doing so.
    """
    if sys.prefix == _PACKAGED_PREFIX:
        return f"in ppmq's source folder, run `scripts/package {extra}`, and install the .deb that it builds"
    in_place = "-e " if (Path(__file__).parents[2] / "pyproject.toml").exists() else ""
    return (
        f"in ppmq's source folder, run `{shlex.quote(sys.executable)} -m pip install {in_place}'.[{extra}]'`"
    )


def require_for_listeners(settings: Settings) -> None:
    if not (settings.http or settings.cluster):
        return
    if missing := [name for name in ("aiohttp", "prometheus_client", "wsproto") if not find_spec(name)]:
        feature, extra = ("Cluster", "cluster") if settings.cluster else ("the Http listener", "http")
        raise ConfigError(f"{feature} needs {' and '.join(missing)}: {how_to_install(extra)}")
