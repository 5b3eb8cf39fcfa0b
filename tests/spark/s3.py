"""A real S3 server on loopback: SeaweedFS, with one bucket."""

import json
import os
import shutil
import subprocess

import pyarrow.fs
import pytest

from tests.rig import eventually, unused_port

BUCKET = "lake"
_KEY, _SECRET = "test", "test-secret"


class S3:
    def __init__(self, folder):
        if not shutil.which("weed"):
            pytest.skip("needs weed, of conda-forge's package seaweedfs")
        services = ("master", "volume", "filer", "s3")
        ports = {f"{name}.port{kind}": unused_port() for name in services for kind in ("", ".grpc")}
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
        }
        login = {"accessKey": _KEY, "secretKey": _SECRET}
        identity = {"name": _KEY, "credentials": [login], "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.peers": "none",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 32,
            "volume.minFreeSpace": "100MiB",
            "s3.config": "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": "s3.sock",
            "filer.localSocket": "filer.sock",
        }
        command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        with (folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                command, cwd=folder, env={"PATH": os.environ["PATH"]}, stdout=log, stderr=log
            )

    def wait(self):
        """Call it with `env` in the environment."""
        files = pyarrow.fs.S3FileSystem(
            access_key=_KEY,
            secret_key=_SECRET,
            region=self.env["AWS_REGION"],
            endpoint_override=self.env["AWS_ENDPOINT_URL"],
            allow_bucket_creation=True,
        )

        def takes_a_file():
            assert self._process.poll() is None
            try:
                files.create_dir(BUCKET)
                with files.open_output_stream(f"{BUCKET}/probe") as probe:
                    probe.write(b"x" * 4096)
            except OSError:
                return False
            return True

        eventually(takes_a_file, 120)

    def close(self):
        self._process.kill()
        self._process.wait()
