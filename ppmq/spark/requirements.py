"""Finds what Spark lacks on this host, and says how to get it."""

import os
import re
import subprocess
from importlib.util import find_spec

from ppmq.config.extras import how_to_install
from ppmq.protocol.errors import Error

_OLDEST_PYSPARK = (4, 2)
_OLDEST_JAVA = 17
_GET_JAVA = (
    "`sudo apt-get install default-jre-headless` (on Fedora or RHEL, "
    "`sudo dnf install java-21-openjdk-headless`)"
)


def require(*, needs_java: bool = True, needs_delta: bool = False) -> None:
    """Raise Error unless Spark's modules can be imported, and Spark started."""
    if lack := missing() if needs_java else _lack_of_extra():
        raise Error(lack)
    if needs_delta and not find_spec("deltalake"):
        raise Error(f"Delta tables need deltalake, of the extra `spark`: {how_to_install('spark')}")


def missing() -> str | None:
    """Say what is lacking and which command gets it, or None if Spark can run."""
    lacks = [lack for lack in (_lack_of_extra(), _lack_of_java()) if lack]
    return "\n".join(lacks) or None


def _lack_of_extra() -> str | None:
    if find_spec("pyspark") and find_spec("pyarrow"):
        return old_pyspark()
    return f"Pipelines need the extra `spark`: {how_to_install('spark')}"


def old_pyspark() -> str | None:
    """Say so if this PySpark lacks the parts of the data source API that we import."""
    from pyspark.version import __version__ as found

    if tuple(map(int, re.findall(r"\d+", found)[:2])) >= _OLDEST_PYSPARK:
        return None
    oldest = ".".join(map(str, _OLDEST_PYSPARK))
    return f"ppmq needs PySpark {oldest} or later, and this is {found}: {how_to_install('spark')}"


def _lack_of_java() -> str | None:
    need = f"Spark needs Java {_OLDEST_JAVA} or later"
    home = os.environ.get("JAVA_HOME")  # Spark prefers it to the PATH.
    java = os.path.join(home, "bin", "java") if home else "java"
    try:
        banner = subprocess.run([java, "-version"], capture_output=True, text=True, check=False).stderr
    except OSError:
        if home:
            return f"{need}, and JAVA_HOME ({home}) holds none: correct it, or run `unset JAVA_HOME`"
        return f"{need}: run {_GET_JAVA}"
    version = re.search(r'version "(?:1\.)?(\d+)', banner)
    if version is None:
        return f"{need}, and `{java} -version` names no version: run {_GET_JAVA}"
    if int(version[1]) < _OLDEST_JAVA:
        return f"{need}, and `{java}` is Java {version[1]}: run {_GET_JAVA}"
    return None
