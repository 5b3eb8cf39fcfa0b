"""Real faults against a real daemon on LevelDB, under load. Those that mount a disk need root.

.venv/bin/python scripts/campaign.py [kills] [power_cuts] [full_disk]
"""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.load import CONFIG, Load
from tests.rig import Daemon, eventually


def conclude(daemon, load, faults):
    daemon.start()
    load.check()
    daemon.stop(signal.SIGTERM)
    verified = daemon.run("verify")
    assert verified.returncode == 0, verified
    assert "Traceback" not in daemon.log()
    print(f"{faults}: of {len(load.confirmed):,} confirmed messages, none was lost, torn or doubled")


def kills(count=200):
    with closing(Daemon(**CONFIG)) as daemon:
        load = Load(daemon, padding=2000)
        for _ in range(count):
            daemon.start()
            with load.running():
                load.await_confirms(random.randrange(1, 3000))
                time.sleep(random.uniform(0, 0.01))
        conclude(daemon, load, f"{count} kills")


@contextmanager
def new_disk():
    """An ext4 image, and a folder to mount it on."""
    with TemporaryDirectory() as scratch:
        image, folder = Path(scratch, "image"), Path(scratch, "disk")
        subprocess.run(["mkfs.ext4", "-q", "-m0", "-b4096", image, "200M"], check=True, capture_output=True)
        folder.mkdir()
        yield image, folder


@contextmanager
def mounted(image, folder):
    subprocess.run(["mount", "-o", "loop,commit=300", image, folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", folder], check=True)


def power_cuts(count=20):
    """A copy of the image, taken without a sync, has only what had reached the disk."""
    with new_disk() as (image, folder), closing(Daemon(DataPath=str(folder / "data"), **CONFIG)) as daemon:
        load, cut = Load(daemon, padding=2000), image.with_name("cut")
        for _ in range(count):
            with mounted(image, folder):
                daemon.start()
                with load.running():
                    load.await_confirms(random.randrange(1, 6000))
                    daemon.process.send_signal(signal.SIGSTOP)
                    os.waitpid(daemon.process.pid, os.WUNTRACED)
                    shutil.copy(image, cut)
            cut.replace(image)
        with mounted(image, folder):
            conclude(daemon, load, f"{count} power cuts")


def full_disk(count=10):
    """Another program takes every free byte, and gives it back."""
    with (
        new_disk() as (image, folder),
        mounted(image, folder),
        closing(Daemon(DataPath=str(folder / "data"), **CONFIG)) as daemon,
    ):
        load = Load(daemon.start(), padding=2000)
        with load.running():
            for _ in range(count):
                load.await_confirms(3000)
                load.refusals.clear()
                with suppress(OSError), open(folder / "filler", "wb", buffering=0) as filler:
                    while True:
                        filler.write(bytes(1 << 16))
                eventually(lambda: load.refusals.count("disk_full") > 50)
                (folder / "filler").unlink()
            load.await_confirms(3000)
        conclude(daemon, load, f"{count} full disks without a restart")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (kills, power_cuts, full_disk)}
    for name in sys.argv[1:] or parts:
        parts[name]()
