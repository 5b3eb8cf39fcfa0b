"""What every destination of a pipeline does."""

from abc import ABC, abstractmethod

from pyspark.sql import DataFrame

from ppmq.protocol.errors import Error
from ppmq.spark.checkpoint import Checkpoint


class Sink(ABC):
    """Takes each batch exactly once. One atomic write decides a batch, and no kill can undo that."""

    @abstractmethod
    def write(self, rows: DataFrame, batch: int) -> int:
        """Return how many rows were added.

        A replay of a decided batch adds none. Its rows are still computed, as Spark's state advances only so.
        """

    @abstractmethod
    def is_decided(self, batch: int) -> bool: ...

    def recover(self) -> int:
        """Finish or undo what a kill interrupted, and return how many rows that added."""
        return 0

    def maintain(self) -> None:  # noqa: B027
        """Do the work that falls due with time, whether or not batches come."""


def set_back_error(checkpoint: Checkpoint, batch: int, table: object, last: int) -> Error:
    return Error(
        f"the checkpoint {checkpoint.folder} was damaged or set back: its batch {batch} "
        f"is not the one in {table}, which has those up to {last}"
    )
