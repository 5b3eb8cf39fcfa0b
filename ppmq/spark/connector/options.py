"""The options of the format `ppmq`. Spark hands them over as text, under names in lower case."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Literal

from ppmq.client.endpoint import find_endpoint, read_password
from ppmq.protocol.errors import Error, quoted
from ppmq.protocol.times import parse_duration_ns
from ppmq.spark.connector.reader import ReadSpec
from ppmq.spark.connector.writer import ProducerSequence
from ppmq.spark.link import PATIENCE_S, Link

_KNOWN = (
    *("socket", "user", "password", "passwordFile", "ca", "cert", "timeout", "topic", "checkpointLocation"),
    *("cursor", "startingOffsets", "endingOffsets", "maxOffsetsPerTrigger", "minPartitions"),
    *("failOnDataLoss", "producer", "sequence", "digest"),
)


class Options:
    def __init__(self, given: Mapping[str, str]) -> None:
        self._given = {name.lower(): value for name, value in given.items()}
        # Spark and the platforms around it add options of their own, so only a likely slip is refused.
        known = {name.lower(): name for name in _KNOWN}
        for name in self._given.keys() - known:
            if close := get_close_matches(name, known, 1, 0.8):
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

    def link(self) -> Link:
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
        return Link(endpoint, patience_s)

    def read_spec(self, link: Link) -> ReadSpec:
        fail_on_loss = self._word("failOnDataLoss") or "true"
        if fail_on_loss not in ("true", "false"):
            raise Error(f"option failOnDataLoss is {quoted(fail_on_loss)}; it takes true or false")
        ends_at_top = self._word("endingOffsets") == "latest"
        return ReadSpec(
            link,
            self.topic(),
            cursor=self.text("cursor"),
            start=self._start(),
            end=None if ends_at_top else self.count("endingOffsets", "latest or "),
            batch_messages=self.count("maxOffsetsPerTrigger"),
            min_partitions=self.count("minPartitions"),
            fail_on_loss=fail_on_loss == "true",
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

    def _start(self) -> int | Literal["earliest", "latest"] | None:
        match self._word("startingOffsets"):
            case "earliest":
                return "earliest"
            case "latest":
                return "latest"
        return self.count("startingOffsets", "earliest, latest or ")
