"""Bounds a batch for a topic. One that can never fit into its queues would stop the pipeline for good."""

from dataclasses import dataclass
from typing import Self

from ppmq.config.settings import Settings
from ppmq.spark.daemon import DaemonClient


@dataclass(frozen=True)
class BatchLimit:
    topic: str
    most: int
    configured: (
        int | None
    )  # The config's MaxQueued serves for a daemon of an older release, which tells none.

    @classmethod
    def of(cls, settings: Settings, topic: str, most: int) -> Self:
        return cls(
            topic, most, next((each.max_queued for each in settings.topics if each.name == topic), None)
        )

    def now(self, daemon: DaemonClient) -> int:
        """Return how many messages a batch may have."""
        return min(self.most, daemon.max_queued(self.topic) or self.configured or self.most)
