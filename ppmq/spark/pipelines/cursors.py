"""Finishes a batch: publishes its malformed rows, and then moves the pipeline's cursors past it."""

from collections.abc import Iterator

import msgspec

from ppmq.config.settings import Settings
from ppmq.protocol.frames import Message
from ppmq.spark.checkpoint import Checkpoint
from ppmq.spark.columns import Stored
from ppmq.spark.connector.log import LogReader, Span
from ppmq.spark.connector.writer import ProducerSequence, TopicWriter, query_producer
from ppmq.spark.parsing.payloads import Parser
from ppmq.spark.pipelines.batch_limit import BatchLimit
from ppmq.spark.pipelines.definition import Definition
from ppmq.spark.pipelines.offsets import BatchOffset

_MOST_REJECTS = 10_000  # One transaction publishes no more than these.
_MOST_REJECT_CHARACTERS = 8 << 20
_REASON_CHARACTERS = 200
_ADDED_TAGS_BYTES = 1024  # This much room is left for the two tags that a reject gains.


def rejects_producer(checkpoint: Checkpoint, epoch: str) -> str:
    return f"{query_producer(checkpoint.query_id())}-rejects-{epoch}"


class Cursors:
    def __init__(
        self, log: LogReader, definition: Definition, checkpoint: Checkpoint, settings: Settings
    ) -> None:
        self._log = log
        self._daemon = log.daemon
        self._settings = definition.settings
        self._parser = Parser(definition.row_format())
        self._checkpoint = checkpoint
        self._config = settings

    def advance(self, end: BatchOffset, *, may_have_malformed: bool = True) -> None:
        """This is safe to repeat, as a cursor holds the malformed rows until they are published."""
        for topic, done in end.topics.items():
            epoch, held = self._daemon.cursor(topic, self._settings.name)
            if epoch == done.epoch and held < done.offset:
                if may_have_malformed and self._settings.rejects_topic:
                    self._publish_rejects(Span(topic, epoch, held, done.offset), self._settings.rejects_topic)
                self._checkpoint.sync()
                self._daemon.advance(topic, self._settings.name, epoch, done.offset)

    def _publish_rejects(self, span: Span, rejects_topic: str) -> None:
        """Read the span a second time. The producer's sequence is the last offset that is done."""
        producer = rejects_producer(self._checkpoint, span.epoch)
        span.after = max(span.after, self._daemon.ask("PRODUCER", producer=producer)["sequence"])
        most = BatchLimit.of(self._config, rejects_topic, _MOST_REJECTS).now(self._daemon)
        for last, messages in self._reject_batches(span, most):
            writer = TopicWriter(self._daemon, rejects_topic)
            prepared = writer.prepare(messages, writer.attempt, producer)
            writer.commit_parts(writer.attempt, [prepared], ProducerSequence(producer, last))

    def _reject_batches(self, span: Span, most: int) -> Iterator[tuple[int, list[Message]]]:
        """Yield each batch with the offset of its last message."""
        messages: list[Message] = []
        last = characters = 0
        for page in self._log.pages(span):
            for row, reason in sorted(self._parser.parse(page)[1].items()):
                messages.append(self._reject(span.topic, page[row], reason))
                last, characters = page[row].offset, characters + len(page[row].payload)
                if len(messages) == most or characters > _MOST_REJECT_CHARACTERS:
                    yield last, messages
                    messages, characters = [], 0
        if messages:
            yield last, messages

    def _reject(self, topic: str, message: Stored, reason: str) -> Message:
        tags = message.tags or {}
        if len(msgspec.json.encode(tags)) > self._config.limits.key_bytes - _ADDED_TAGS_BYTES:
            tags = {}
        return Message(
            key=message.given_key or message.key,
            payload=message.payload,
            encoding=message.encoding,
            route_key=message.route_key,
            tags=tags | {"reason": reason[:_REASON_CHARACTERS], "origin": f"{topic}:{message.offset}"},
        )
