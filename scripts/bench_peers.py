"""ppmq beside Redis Streams, NATS JetStream and Mosquitto, on the same work in one run.

    .venv/bin/python scripts/bench_peers.py [--rounds N] [--chart docs/peers.svg]

ppmq and Redis confirm after a sync. NATS 2.9 and Mosquitto cannot, and confirm from memory.
"""

import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median

import click
import peers

from ppmq.bench import daemon, workloads

BROKERS = {
    "ppmq": daemon.running,
    "Redis Streams": partial(peers.running, peers.Redis),
    "NATS JetStream*": partial(peers.running, peers.Nats),
    "Mosquitto*": partial(peers.running, peers.Mosquitto),
}
KEYED_BROKERS = {
    "ppmq": partial(daemon.running, topic=daemon.KEYED_TOPIC, make_message=daemon.keyed),
    "Redis Streams": partial(peers.running, peers.KeyedRedis),
}
KEYED, KEYED_MEMORY = "Keyed, messages/s", "Keyed memory, MiB"
BATCHES, SINGLES = "Batches, messages/s", "One at a time, messages/s"
LATENCY, MEMORY = "Latency, µs", "Memory, MiB"


def backlog(rate_name, memory_name, broker, repeats=False):
    measured = workloads.backlog(broker, 3000, repeats)
    return {rate_name: measured.messages_per_s, memory_name: measured.memory_bytes / (1 << 20)}


WORK = (
    (BROKERS, partial(backlog, BATCHES, MEMORY)),
    (KEYED_BROKERS, partial(backlog, KEYED, KEYED_MEMORY, repeats=True)),
    (BROKERS, lambda broker: {SINGLES: workloads.singles(broker, 1.5)}),
    (BROKERS, lambda broker: {LATENCY: workloads.latency_s(broker, 1000) * 1e6}),
)


def chart(medians):
    shapes = []
    for panel, figure in enumerate((BATCHES, SINGLES, LATENCY, MEMORY)):
        x, y, values = 20 + 400 * (panel % 2), 30 + 135 * (panel // 2), medians[figure]
        better = "more" if figure in (BATCHES, SINGLES) else "less"
        shapes.append(f'<text x="{x}" y="{y}" font-weight="bold">{figure} ({better} is better)</text>')
        for row, (name, value) in enumerate(values.items()):
            top, width = y + 12 + 23 * row, 190 * value / max(values.values())
            colour = "#0969da" if name == "ppmq" else "#afb8c1"
            shapes += [
                f'<text x="{x}" y="{top + 13}">{name}</text>',
                f'<rect x="{x + 120}" y="{top}" width="{width:.0f}" height="17" fill="{colour}"/>',
                f'<text x="{x + 126 + width:.0f}" y="{top + 13}">{value:,.0f}</text>',
            ]
    return "\n".join(
        [
            '<svg xmlns="http://www.w3.org/2000/svg" width="810" height="305" font-family="sans-serif" font-size="13">',  # noqa: E501
            '<rect width="810" height="305" fill="white"/>',
            *shapes,
            '<text x="20" y="292" fill="#57606a">* confirms without a sync</text>',
            "</svg>\n",
        ]
    )


@click.command()
@click.option("--rounds", default=5)
@click.option("--chart", "chart_path", type=Path, help="Write an SVG chart there.")
def main(rounds, chart_path):
    seen = defaultdict(partial(defaultdict, list))
    for brokers, work in WORK * rounds:
        for name, running in brokers.items():
            with running(Path(tempfile.gettempdir())) as broker:
                for figure, value in work(broker).items():
                    seen[figure][name].append(value)
    medians = {figure: {name: median(runs) for name, runs in by.items()} for figure, by in seen.items()}
    print(f"{'':28}", *(f"{name:>16}" for name in BROKERS), "   ppmq / Redis")
    for figure, values in medians.items():
        pairs = zip(seen[figure]["ppmq"], seen[figure]["Redis Streams"], strict=True)
        ratio = median(ours / theirs for ours, theirs in pairs)
        cells = (f"{values[name]:16,.0f}" if name in values else " " * 16 for name in BROKERS)
        print(f"{figure:28}", *cells, f"{ratio:15.2f}")
    if chart_path:
        chart_path.write_text(chart(medians))


if __name__ == "__main__":
    main()
