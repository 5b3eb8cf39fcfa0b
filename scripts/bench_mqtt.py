"""Beside Mosquitto with persistence on: QoS 1 from 16 publishers to a lasting session, memory, and syncs.

Both brokers get the same packets from the same client, which does as little as it can. Only ppmq syncs.
Its syncs under retained readings at QoS 0 are counted with strace.
"""

import argparse
import getpass
import json
import os
import re
import resource
import selectors
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

PUBLISHERS, WINDOW, PAYLOAD_BYTES, IDLE = 16, 100, 100, 5000
SENSORS = 100


def packet(first_byte: int, body: bytes) -> bytes:
    assert len(body) < 128
    return bytes([first_byte, len(body)]) + body


def text(value: str) -> bytes:
    return len(value).to_bytes(2) + value.encode()


def connect(port: int, client_id: str, clean: bool = True, filter: str | None = None) -> socket.socket:
    sock = socket.create_connection(("127.0.0.1", port), 30)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.sendall(packet(0x10, text("MQTT") + bytes([4, clean << 1, 2, 0]) + text(client_id)))
    assert sock.recv(4)[3] == 0
    if filter:
        sock.sendall(packet(0x82, b"\0\1" + text(filter) + b"\1"))
        assert sock.recv(5)[4] == 1
    return sock


def rate(port: int, root: str, each: int) -> float:
    """Messages a second, until the subscriber has them all."""
    names = [text(f"{root}/{number:02}") for number in range(PUBLISHERS)]
    streams = [
        memoryview(
            b"".join(packet(0x32, name + (n + 1).to_bytes(2) + b"x" * PAYLOAD_BYTES) for n in range(each))
        )
        for name in names
    ]
    size, id_at = len(streams[0]) // each, 2 + len(names[0])
    with ExitStack() as held:
        subscriber = held.enter_context(connect(port, f"sub-{root}", False, f"{root}/#"))
        publishers = [held.enter_context(connect(port, f"pub{number}")) for number in range(PUBLISHERS)]
        selector = held.enter_context(selectors.DefaultSelector())
        selector.register(subscriber, selectors.EVENT_READ)
        acked_bytes, received, rest, started = [0] * PUBLISHERS, 0, b"", time.perf_counter()
        for number, sock in enumerate(publishers):
            selector.register(sock, selectors.EVENT_READ, number)
            sock.sendall(streams[number][: WINDOW * size])
        while received < PUBLISHERS * each:
            events = selector.select(30)
            assert events, f"only {received} messages came"
            for key, _ in events:
                if (number := key.data) is not None:
                    sent = acked_bytes[number] // 4 + WINDOW
                    acked_bytes[number] += len(publishers[number].recv(1 << 16))
                    allowed = acked_bytes[number] // 4 + WINDOW
                    publishers[number].sendall(streams[number][sent * size : allowed * size])
                    continue
                data = rest + subscriber.recv(1 << 20)
                count = len(data) // size
                data, rest, received = data[: count * size], data[count * size :], received + count
                acks = bytearray(b"\x40\2\0\0" * count)
                acks[2::4], acks[3::4] = data[id_at::size], data[id_at + 1 :: size]
                subscriber.sendall(acks)
        return received / (time.perf_counter() - started)


def idle_bytes(port: int, pid: int) -> float:
    def resident_bytes() -> int:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()

    before = resident_bytes()
    with ExitStack() as held:
        for number in range(IDLE):
            held.enter_context(connect(port, f"idle{number}", filter=f"devices/{number}/commands"))
        return (resident_bytes() - before) / IDLE


def syncs(port: int, pid: int, root: str, seconds: int) -> int:
    """Count the daemon's syncs while each sensor retains a new reading a second, and a panel follows them."""
    with ExitStack() as held:
        panel = held.enter_context(connect(port, "panel", False, f"{root}/#"))
        sensors = [held.enter_context(connect(port, f"sensor{number}")) for number in range(SENSORS)]
        command = ["strace", "-f", "-e", "trace=fsync,fdatasync,sync_file_range,msync", "-p", str(pid)]
        tracer = held.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        assert tracer.stderr
        assert "attached" in tracer.stderr.readline()
        started = time.monotonic()
        for count in range(seconds * SENSORS):
            time.sleep(max(0, started + count / SENSORS - time.monotonic()))
            reading = packet(0x31, text(f"{root}/{count % SENSORS}") + b"%d" % count)
            sensors[count % SENSORS].sendall(reading)
            assert panel.recv(len(reading))[1:] == reading[1:]
        tracer.terminate()
        return len(re.findall(r"sync\w*\(", tracer.stderr.read()))


@contextmanager
def broker(name: str, parent: str | None) -> Iterator[tuple[int, int]]:
    """Its port and pid."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with TemporaryDirectory(dir=parent) as folder:
        config = Path(folder, "config")
        if name == "ppmq":
            settings = {
                "ServerSocket": f"{folder}/mq.sock",
                "DataPath": folder,
                "Topics": [{"Name": "known"}, {"Name": "logged", "Subscribers": ["logger"]}],
                "Subscribers": [{"Name": "logger"}],
                "Mqtt": {"Listen": f"127.0.0.1:{port}"},
                "Anonymous": {"Publish": ["#"], "Subscribe": ["#"]},
                "Limits": {"Connections": 2 * IDLE, "SessionMessages": 10_000_000},
            }
            config.write_text(json.dumps(settings))
            command = [sys.executable, "-m", "ppmq", "serve", "--config", str(config)]
        else:
            config.write_text(
                f"listener {port} 127.0.0.1\nallow_anonymous true\nuser {getpass.getuser()}\n"
                f"persistence true\npersistence_location {folder}/\nset_tcp_nodelay true\n"
                "max_queued_messages 0\nmax_inflight_messages 1000\nlog_type none\n"
            )
            command = [name, "-c", str(config)]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                while process.poll() is None:
                    with socket.socket() as sock:
                        if sock.connect_ex(("127.0.0.1", port)) == 0:
                            break
                    time.sleep(0.05)
                yield port, process.pid
            finally:
                process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", type=int, default=10_000, help="messages from each publisher, up to 65535")
    parser.add_argument("--folder", help="for the data, on the disk to be measured")
    parser.add_argument(
        "--seconds", type=int, default=180, help="for which the sensors publish, in each case"
    )
    parser.add_argument("--rounds", type=int, default=5, help="of QoS 1, whose medians are shown")
    options = parser.parse_args()
    mosquitto = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin") or sys.exit(
        "install mosquitto"
    )
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    cases = {
        "Mosquitto": (mosquitto, "other"),
        "ppmq, the built-in topic": ("ppmq", "other"),
        "ppmq, a declared topic": ("ppmq", "known"),
    }
    rates: dict[str, list[float]] = {case: [] for case in cases}
    for _ in range(options.rounds):
        for case, (name, root) in cases.items():
            with broker(name, options.folder) as (port, _):
                rates[case].append(rate(port, root, options.each))
    for case, each in rates.items() if options.rounds else ():
        ratio = median(ours / theirs for ours, theirs in zip(each, rates["Mosquitto"], strict=True))
        print(f"{case}, QoS 1: {median(each):,.0f} messages a second, {ratio:.2f} times Mosquitto")
    for root, kind in (("other", "the built-in topic"), ("logged", "a topic whose worker is away")):
        if options.seconds:
            with broker("ppmq", options.folder) as (port, pid):
                count = syncs(port, pid, root, options.seconds)
            print(
                f"ppmq, {SENSORS} sensors that retain at QoS 0, {kind}: {count} syncs in {options.seconds}s"
            )
    for name in ("ppmq", mosquitto):
        with broker(name, options.folder) as (port, pid):
            size_kib = idle_bytes(port, pid) / 1024
        print(f"{Path(name).name}, {IDLE:,} idle connections with a subscription: {size_kib:.1f} KiB each")


if __name__ == "__main__":
    main()
