"""Tells by the SQL's words which columns can be left out, as Spark cannot prune a Python source."""

import re

from ppmq.config.pipelines import PipelineSettings


def may_use(settings: PipelineSettings, column: str) -> bool:
    """A doubt keeps the column."""
    text = f"{settings.sql} {settings.watermark.column if settings.watermark else ''}".lower()
    text = re.sub(r"count\s*\(\s*\*\s*\)", "", text)
    name = re.escape(column.lower().replace("`", "``"))
    return re.search(rf"\*|\|>|(?<!\w)(table|natural|{name})(?!\w)|^\W*from\b", text) is not None
