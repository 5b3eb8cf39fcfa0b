"""The mixed load, and connections of every protocol that come and go. Memory, descriptors and disk stay flat.

.venv/bin/python scripts/soak.py [MINUTES]

Caches and times to live take some minutes to fill, so a run of much less than 20 may seem to leak.
"""

import asyncio
import logging
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count
from pathlib import Path
from threading import Event
from urllib.request import Request, urlopen

import aiohttp
from paho.mqtt import publish
from paho.mqtt.client import CallbackAPIVersion, Client

sys.path.insert(0, str(Path(__file__).parents[1]))

import ppmq
from ppmq.bench.workloads import payloads
from tests.load import Load, config, growth
from tests.rig import Daemon, Peer, unused_port

HOST = "127.0.0.1"
TCP, MQTT, HTTP = unused_port(), unused_port(), unused_port()
CONFIG = {
    "Tcp": {"Listen": f"{HOST}:{TCP}"},
    "Mqtt": {"Listen": f"{HOST}:{MQTT}"},
    "Http": {"Listen": f"{HOST}:{HTTP}"},
    "Anonymous": {"Publish": "#", "Subscribe": "#", "Subscribers": "#", "Monitor": True},
    "Transactions": {"Remember": "1m"},
    "Patterns": [{"Name": "chat/+", "History": {"Size": 10, "TTL": "10s", "MetaTTL": "10s"}}],
    "Topics": [
        *config()["Topics"],
        {"Name": "plain", "Subscribers": "s", "IdempotencyTTL": "1m"},
        {
            "Name": "jobs",
            "Subscribers": "s",
            "Dedupe": True,
            "Priorities": 3,
            "MaxAttempts": 2,
            "DeadTTL": "5s",
        },
        {"Name": "sensors", "History": {"Size": 1000}, "IdempotencyTTL": "1m"},
        {"Name": "ticks"},
        {"Name": "pushed", "Subscribers": "dialled"},
    ],
}


def client(daemon, number):
    with ppmq.connect(daemon.socket) as mq, mq.subscribe("plain", "s") as subscription:
        mq.publish_many("plain", payloads(300))
        with mq.transaction() as transaction:
            transaction.publish("plain", "last")
        for _ in range(301):
            subscription.get().ack()


def tcp(daemon, number):
    with closing(Peer(socket.create_connection((HOST, TCP)))) as peer:
        keys = enumerate(payloads(60))
        jobs = ({"Key": key, "Priority": index % 3, "Delay": "5ms"} for index, key in keys)
        assert peer.publish(*jobs, topic="jobs")["ok"]
        batch = peer.subscribe("jobs").take()
        peer.ok(command="NACK", keys=[batch[0]["Offset"]], dead=True, **peer.queue)
        peer.ack(batch[1:])
        peer.drain()


def pushed(daemon, number):
    with closing(Peer(daemon.socket)) as peer:
        left = 20
        assert peer.publish(*({"OrderKey": f"{number}.{n}"} for n in range(left)), topic="pushed")["ok"]
        while left:
            acks = [message["Key"] for message in daemon.listener.take()]
            peer.ok(topic="pushed", subscriber="dialled", acks=acks)
            left -= len(acks)


def declared(daemon, number):
    """The schedule is deleted, and the temporary subscriber goes by itself, with what it was sent."""
    name = f"passing{number}"
    with closing(Peer(daemon.socket)) as peer:
        peer.ok(command="DECLARE", schedule=name, topic="ticks", options={"Cron": "* * * * * *"})
        peer.ok(command="OPEN", topic="ticks", subscriber=name, ttl="1s")
        assert peer.subscribe("ticks", name).take()
        peer.ok(command="DELETE", schedule=name)


def post(daemon, number):
    headers = {"Content-Type": "application/x-ndjson", "Idempotency-Key": str(number)}
    lines = "\n".join(payloads(20)).encode()
    with urlopen(Request(f"http://{HOST}:{HTTP}/topics/sensors", lines, headers)) as reply:
        reply.read()


def websocket(daemon, number):
    async def chat(topic):
        async with aiohttp.ClientSession() as session, session.ws_connect(f"ws://{HOST}:{HTTP}/ws") as ws:
            for watched in (topic, "sensors"):
                await ws.send_json({"command": "WATCH", "topic": watched, "presence": True, "delta": True})
            await ws.send_json({"topic": topic, "messages": [{"Payload": "hello"}] * 20})
            while (await ws.receive_json()).get("topic") != topic:
                pass

    asyncio.run(chat(f"chat/{number}"))


def mqtt(daemon, number):
    name, server = f"sensors/{number % 50}", {"hostname": HOST, "port": MQTT}
    readings = [(name, payload, index % 3, index == 29) for index, payload in enumerate(payloads(30))]
    publish.multiple(readings, will={"topic": "wills", "payload": "gone"}, **server)
    # Until its session is there, a device gets only the retained one.
    missing = {payload.encode() for _, payload, _, retained in readings if retained or number >= 50}
    device = Client(CallbackAPIVersion.VERSION2, f"device{number % 50}", clean_session=False)
    device.on_message = lambda _, __, message: missing.discard(message.payload)
    device.connect(HOST, MQTT)
    device.subscribe(name, 1)
    while missing:
        assert not device.loop()
    device.disconnect()


def monitor(daemon, number):
    with urlopen(f"http://{HOST}:{HTTP}/{'metrics' * (number % 2)}") as page:
        page.read()


def repeat(work, daemon, rounds, stop):
    for number in count():
        work(daemon, number)
        rounds[work.__name__] += 1
        if stop.wait(0.2):
            return


def main(minutes):
    rounds, stop, samples = Counter(), Event(), []
    kinds = (client, tcp, pushed, declared, post, websocket, mqtt, monitor)
    with closing(Daemon(**CONFIG)) as daemon, ThreadPoolExecutor(len(kinds)) as pool:
        path = str(daemon.folder / "dialled.sock")
        dialled = {"Name": "dialled", "Socket": path, "Rate": "1000/s", "OrderKeyRate": "1/s"}
        daemon.settings["Subscribers"] = [*config()["Subscribers"], dialled]
        daemon.listener = daemon.start().listen(path)
        with Load([daemon], padding=100, pause_s=0.05).running() as load:
            futures = [pool.submit(repeat, work, daemon, rounds, stop) for work in kinds]
            end_s = time.monotonic() + 60 * minutes
            try:
                while time.monotonic() < end_s and not any(future.done() for future in futures):
                    samples.append(growth.sample(daemon))
                    time.sleep(1)
                    load.goes_on()
            finally:
                stop.set()
            for future in futures:
                future.result()
        assert not load.target.lost_connections, "the daemon closed a connection of the load"
        assert not load.target.refusals, load.target.refusals
        assert "Traceback" not in daemon.log(), daemon.log()
    print(f"{minutes:g} minutes; rounds:", *(f"{number:,} {name};" for name, number in rounds.items()))
    print(f"Every check held for {load.summary()}")
    for name, values in growth.by_quarter(samples).items():
        print(f"{name} in each quarter:", *(f"{value:.1f}" for value in values))
    leaks = growth.leaks(samples)
    return f"These kept growing: {', '.join(leaks)}" if leaks else 0


if __name__ == "__main__":
    logging.getLogger("paho").setLevel(logging.CRITICAL)  # its helpers log their own leaving as an error
    sys.exit(main(float(sys.argv[1]) if sys.argv[1:] else 20))
