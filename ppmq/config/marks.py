"""These types tell the config reader how a setting is spelled. Duration, Size and Count are with Limits."""

from typing import Annotated

from msgspec import Meta

# Both kinds of path expand ~ and variables, and take an empty path as absent.
FilePath = Annotated[str, Meta(title="file_path")]  # It is relative to the config file's folder.
# It is relative to the working directory, as in ppMQ.
WorkingPath = Annotated[str, Meta(title="working_path")]
# This is read as a FilePath, unless it is a URL.
TableLocation = Annotated[str, Meta(title="table_location")]

RateText = Annotated[str, Meta(title="rate")]  # It is checked, and kept as it was written.
Mode = Annotated[int, Meta(title="mode")]  # It is read as octal, however it is written.
CountOrDefault = Annotated[int, Meta(ge=1, title="count_or_default")]  # ppMQ's files write 0 for the default.
