"""Gives a daemon a real file system whose power can be cut, and whose writes can fail. It needs root."""

import os
import re
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.rig import eventually


class Disk:
    """This is ext4 on an image. Its journal has another, so that it outlives failing writes of data."""

    def __init__(self, size="200M"):
        self._scratch = TemporaryDirectory()
        self.folder, self._image, self._journal = (
            Path(self._scratch.name, name) for name in ("disk", "image", "journal")
        )
        self._mounted = ExitStack()
        self.folder.mkdir()
        mkfs = ("mkfs.ext4", "-q", "-b4096")
        _run(*mkfs, "-O", "journal_dev", self._journal, "8M")
        with _loop_device(self._journal) as journal:
            _run(*mkfs, "-m0", "-E", "lazy_itable_init=0", "-J", f"device={journal}", self._image, size)
        self._mount()

    def close(self):
        self._mounted.close()
        self._scratch.cleanup()

    def cut_power(self, daemon):
        """End the daemon. A copy of the images, taken without a sync, has only what had reached the disk."""
        daemon.process.send_signal(signal.SIGSTOP)
        _await_stop(daemon.process.pid)
        images = (self._journal, self._image)
        for image in images:
            _run("cp", image, image.with_suffix(".cut"))
        daemon.stop()
        self._mounted.close()
        for image in images:
            image.with_suffix(".cut").replace(image)
        self._mount()

    def remount(self):
        """Drop the cache, as a reboot does. A page whose write has failed counts as clean, and is lost."""
        self._mounted.close()
        self._mount()

    @contextmanager
    def failing(self):
        """Every write of data fails with EIO meanwhile, because the loop device may not change its file."""
        _run("chattr", "+i", self._image)
        try:
            yield
        finally:
            _run("chattr", "-i", self._image)

    @contextmanager
    def full(self, at_once):
        """Another program takes every free byte, and gives it back.

        Unless it does so at once, it also takes what the daemon frees of its reserve meanwhile.
        """
        with suppress(OSError), open(self.folder / "filler", "wb", buffering=0) as filler:
            if at_once:  # This fails, and keeps what it has got.
                os.posix_fallocate(filler.fileno(), 0, self._image.stat().st_size)
            while True:
                filler.write(bytes(1 << 16))
        try:
            yield
        finally:
            (self.folder / "filler").unlink()

    def _mount(self):
        journal = self._mounted.enter_context(_loop_device(self._journal))
        _run("mount", "-o", f"loop,commit=300,journal_path={journal}", self._image, self.folder)
        self._mounted.callback(_run, "umount", self.folder)


def _run(*words):
    result = subprocess.run(words, capture_output=True, text=True)
    if result.returncode:
        raise OSError(f"{words[0]}: {result.stderr.strip()}")
    return result.stdout.strip()


@contextmanager
def _loop_device(image):
    device = _run("losetup", "--find", "--show", image)
    try:
        yield device
    finally:
        _run("losetup", "--detach", device)


def _await_stop(pid):
    def states():
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError):
                yield re.search(r"State:\s(.)", Path(f"/proc/{pid}/task/{thread}/status").read_text())[1]

    eventually(lambda: set(states()) <= set("TtZ"))
