"""The options of the format `ppmq`. Spark hands them over as text, under names in lower case."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Literal

from ppmq.client.endpoint import find_endpoint, read_password
from ppmq.protocol.errors import Error, quoted
from ppmq.protocol.times import parse_duration_ns, parse_instant_ns
from ppmq.spark.connector.reader import ReadSpec
from ppmq.spark.connector.writer import ProducerSequence
from ppmq.spark.daemon import PATIENCE_S, DaemonClient
from ppmq.spark.failures import warn

_KNOWN = (
    *("socket", "user", "password", "passwordFile", "ca", "cert", "timeout", "topic", "checkpointLocation"),
    *("cursor", "startingOffsets", "endingOffsets", "maxOffsetsPerTrigger", "minPartitions"),
    *("failOnDataLoss", "producer", "sequence", "digest"),
    *("startingTimestamp", "endingTimestamp", "startingOffsetsByTimestampStrategy"),
)
# These options of Kafka's choose rows, so ignoring one would give a wrong answer. Ours stand beside them.
_REFUSED = {
    "subscribe": "topic",
    "subscribePattern": "topic",
    "assign": "topic",
    "startingOffsetsByTimestamp": "startingTimestamp",
    "endingOffsetsByTimestamp": "endingTimestamp",
}
# Kafka's other options start with one of these.
_IGNORED = (
    *("kafka.", "kafkaconsumer.", "fetchoffset.", "groupidprefix", "includeheaders"),
    *("minoffsetspertrigger", "maxtriggerdelay", "maxrecordsperpartition"),
)


class Options:
    def __init__(self, given: Mapping[str, str]) -> None:
        self._given = {name.lower(): value for name, value in given.items()}
        # Spark and the platforms around it add options of their own, so only a likely slip is refused.
        known = {name.lower(): name for name in _KNOWN}
        for theirs, ours in _REFUSED.items():
            if theirs.lower() in self._given:
                raise Error(f"option {theirs} is Kafka's, and would choose other rows; use {ours}")
        for name in sorted(self._given.keys() - known):
            if name.startswith(_IGNORED):
                warn(f"option {quoted(name)} is Kafka's, and is ignored")
            elif close := get_close_matches(name, known, 1, 0.8):
                raise Error(f"unknown option {quoted(name)}; did you mean {known[close[0]]!r}?")

    def text(self, name: str) -> str | None:
        return self._given.get(name.lower()) or None

    def count(self, name: str, words: str = "") -> int | None:
        if (text := self.text(name)) is None:
            return None
        if not text.strip().isdecimal() or not 0 < int(text) < 1 << 63:
            raise Error(f"option {name} is {quoted(text)}; it takes {words}a whole number from 1")
        return int(text)

    def topic(self) -> str:
        if (topic := self.text("topic")) is None:
            raise Error('name the topic, with .option("topic", NAME)')
        return topic

    def daemon(self) -> DaemonClient:
        password_file = self.text("passwordFile")
        endpoint = find_endpoint(
            self.text("socket"),
            user=self.text("user"),
            password=read_password(password_file) if password_file else self.text("password"),
            ca=self.text("ca"),
            cert=self.text("cert"),
        )
        timeout = self.text("timeout")
        try:
            patience_s = parse_duration_ns(timeout) / 1e9 if timeout else PATIENCE_S
        except ValueError as error:
            raise Error(f"option timeout: {error}") from None
        if not patience_s:
            raise Error("option timeout must be more than 0")
        return DaemonClient(endpoint, patience_s)

    def read_spec(self, daemon: DaemonClient) -> ReadSpec:
        ends_at_top = self._word("endingOffsets") == "latest"
        return ReadSpec(
            daemon,
            self.topic(),
            cursor=self.text("cursor"),
            start=self._start(),
            end=None if ends_at_top else self.count("endingOffsets", "latest or "),
            start_ns=self._time_ns("startingTimestamp"),
            end_ns=self._time_ns("endingTimestamp"),
            needs_message_at_start=self._either("startingOffsetsByTimestampStrategy", "latest", "error")
            == "error",
            batch_messages=self.count("maxOffsetsPerTrigger"),
            min_partitions=self.count("minPartitions"),
            fail_on_loss=self._either("failOnDataLoss", "true", "false") == "true",
            checkpoint_location=self.text("checkpointLocation"),
        )

    def producer_sequence(self) -> ProducerSequence | None:
        producer, sequence = self.text("producer"), self.count("sequence")
        if producer and sequence:
            return ProducerSequence(producer, sequence, self.text("digest"))
        if producer or sequence:
            raise Error("the options producer and sequence go together")
        return None

    def _word(self, name: str) -> str:
        return (self.text(name) or "").strip().lower()

    def _either(self, name: str, default: str, other: str) -> str:
        if (word := self._word(name) or default) not in (default, other):
            raise Error(f"option {name} is {quoted(word)}; it takes {default} or {other}")
        return word

    def _time_ns(self, name: str) -> int | None:
        if (text := self.text(name)) is None:
            return None
        try:
            return int(text) * 1_000_000 if text.strip().isdecimal() else parse_instant_ns(text.strip())
        except ValueError:
            raise Error(
                f"option {name} is {quoted(text)}; it takes Unix milliseconds, "
                "or a time like 2030-01-02T03:04:05Z"
            ) from None

    def _start(self) -> int | Literal["earliest", "latest"] | None:
        match self._word("startingOffsets"):
            case "earliest":
                return "earliest"
            case "latest":
                return "latest"
        return self.count("startingOffsets", "earliest, latest or ")
