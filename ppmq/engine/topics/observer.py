"""How the layers above learn what happens in topics, without the topics knowing them by name."""

from ppmq.config.settings import TopicSettings
from ppmq.engine.log.batch import Batch


class TopicObserver:
    """A subclass overrides what it cares about. Every call comes before the commit that makes it durable."""

    def needs_lines(self, topic: str) -> bool:
        """Say whether `published` must be given this topic's messages in their full form."""
        return False

    def keeps_alive(self, topic: str) -> bool:
        """Say whether the topic is in use, so that MetaTTL must not remove it."""
        return False

    def published(self, topic: TopicSettings, epoch: str, first: int, batch: Batch, lines: bytes) -> None:
        """A batch has entered the log, from the offset `first` on."""

    def retained_removed(self, topic: str, epoch: str, route_key: str, reason: str) -> None:
        """An address has no retained value any more."""

    def retained_emptied(self, topic: str) -> None:
        """All of a topic's retained values are gone at once."""
