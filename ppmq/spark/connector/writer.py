"""Publishes rows exactly once: tasks prepare them unseen, and the driver commits what finished tasks did."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql.datasource import DataSourceArrowWriter, DataSourceStreamArrowWriter, WriterCommitMessage

from ppmq.protocol.errors import Code, Error, Refused
from ppmq.protocol.frames import Message
from ppmq.spark.checkpoint import local_checkpoint, sync_location
from ppmq.spark.columns import to_messages
from ppmq.spark.daemon import DaemonClient

QUERY_ID = "sql.streaming.queryId"  # This is a local property of a stream's thread and tasks.
_PART_CHARACTERS = 512 << 10
_MESSAGE_CHARACTERS = 100  # This much is allowed for a message's other fields.
# Only after this long does a job's open transaction show as parked. It can still be committed then.
_TIMEOUT = "1h"


@dataclass
class Prepared(WriterCommitMessage):
    transaction: str
    parts: list[str]
    query: str = ""


Results = list[WriterCommitMessage | None]


@dataclass(frozen=True)
class ProducerSequence:
    """Makes a commit count once, however often it is made. The fields are those of COMMIT."""

    producer: str
    sequence: int
    digest: str | None = None


def batch_sequence(query: str, batch: int, checkpoint_location: str | None) -> ProducerSequence:
    checkpoint = local_checkpoint(checkpoint_location)
    # A bare path that is not on this host is on Hadoop's default file system.
    digest = checkpoint.digest(batch) if checkpoint and checkpoint.folder.is_dir() else None
    return ProducerSequence(query_producer(query), batch + 1, digest)


class TopicWriter:
    def __init__(self, daemon: DaemonClient, topic: str, checkpoint_location: str | None = None) -> None:
        self._daemon = daemon
        self._topic = topic
        self._location = checkpoint_location
        self.attempt = f"spark-{uuid.uuid4().hex}"

    def prepare(self, messages: Iterable[Message], transaction: str, producer: str | None) -> Prepared:
        task = uuid.uuid4().hex[:16]  # A retried or speculative task must not replace another's parts.
        parts: list[str] = []
        with self._daemon:
            for part in _in_parts(messages):
                parts.append(f"{task}-{len(parts)}")
                self._daemon.ask(
                    "PREPARE",
                    transaction=transaction,
                    part=parts[-1],
                    topic=self._topic,
                    messages=part,
                    producer=producer,
                    timeout=_TIMEOUT,
                )
        return Prepared(transaction, parts)

    def commit_parts(
        self, transaction: str, results: list[Prepared], sequence: ProducerSequence | None
    ) -> None:
        parts = [part for result in results for part in result.parts]
        if not parts and not sequence:
            return
        try:
            with self._daemon:
                numbers = vars(sequence) if sequence else {}
                self._daemon.ask("COMMIT", transaction=transaction, parts=parts, **numbers)
        except Refused as refusal:
            if refusal.code != Code.CONFLICT or not sequence:
                raise
            cause = (
                "this batch contradicts an earlier one, as when a checkpoint is damaged, copied or set back"
            )
            raise Refused(Code.CONFLICT, f"{cause}: {refusal.message}") from None

    def roll_back(self, transaction: str) -> None:
        # The job's own error says more than ours would. A producer's next COMMIT clears what is left.
        with suppress(Error), self._daemon.impatient() as daemon:
            daemon.ask("ROLLBACK", transaction=transaction)


class BatchWriter(TopicWriter, DataSourceArrowWriter):
    def __init__(
        self,
        daemon: DaemonClient,
        topic: str,
        checkpoint_location: str | None,
        sequence: ProducerSequence | None,
    ) -> None:
        super().__init__(daemon, topic, checkpoint_location)
        self._sequence = sequence

    def write(self, iterator: Iterator[pa.RecordBatch]) -> Prepared:
        producer = self._sequence.producer if self._sequence else None
        return self.prepare(to_messages(iterator), self.attempt, producer)

    def commit(self, messages: Results) -> None:
        if self._location:
            sync_location(self._location)
        self.commit_parts(self.attempt, _prepared(messages), self._sequence)

    def abort(self, messages: Results) -> None:
        self.roll_back(self.attempt)


class StreamWriter(TopicWriter, DataSourceStreamArrowWriter):
    """Spark makes one for the tasks and another to commit, so the results carry all that those share."""

    def write(self, iterator: Iterator[pa.RecordBatch]) -> Prepared:
        task = TaskContext.get()
        assert task is not None
        batch, query = task.getLocalProperty("streaming.sql.batchId"), task.getLocalProperty(QUERY_ID)
        assert batch is not None
        assert query is not None
        prepared = self.prepare(to_messages(iterator), f"{self.attempt}-{batch}", query_producer(query))
        prepared.query = query
        return prepared

    def commit(self, messages: Results, batchId: int) -> None:
        sync_location(self._location)  # Otherwise a power cut could give this number to other rows.
        if results := _prepared(messages):
            sequence = batch_sequence(results[0].query, batchId, self._location)
            self.commit_parts(results[0].transaction, results, sequence)

    def abort(self, messages: Results, batchId: int) -> None:
        if results := _prepared(messages):
            self.roll_back(results[0].transaction)


def query_producer(query: str) -> str:
    return f"spark-{query}"


def _prepared(results: Results) -> list[Prepared]:
    return [result for result in results if isinstance(result, Prepared)]


def _in_parts(messages: Iterable[Message]) -> Iterator[list[Message]]:
    part: list[Message] = []
    characters = 0
    for message in messages:
        size = _characters(message)
        if part and characters + size > _PART_CHARACTERS:
            yield part
            part, characters = [], 0
        part.append(message)
        characters += size
    if part:
        yield part


def _characters(message: Message) -> int:
    size = _MESSAGE_CHARACTERS + len(message.payload or "") + len(message.key or "")
    size += len(message.route_key or "")
    return size + sum(len(name) + len(text) for name, text in message.tags.items()) if message.tags else size
