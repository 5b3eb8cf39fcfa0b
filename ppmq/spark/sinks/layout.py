"""The columns of a table, and how those of a pipeline's rows differ from them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pyspark.sql import types

from ppmq.protocol.errors import quoted

_COLLATION = re.compile(r"(?<=string) collate \w+")  # It changes no stored value, and deltalake drops it.


@dataclass(frozen=True)
class Layout:
    columns: types.StructType  # A Parquet folder does not tell its partitions' types, so may lack those.
    partition_by: Sequence[str] = ()

    @property
    def day_column(self) -> str | None:
        """Return the partition column by which `Keep` tells a row's age."""
        days = (name for name in self.partition_by if self.columns[name].dataType == types.DateType())
        return next(days, None)

    def changes_to(self, new: "Layout", *, may_add: bool) -> Iterator[str]:
        if list(self.partition_by) != list(new.partition_by):
            old_names, new_names = ", ".join(self.partition_by), ", ".join(new.partition_by)
            yield f"PartitionBy was [{old_names}], and is now [{new_names}]"
            return
        before, after = dict(_leaves(self.columns, "")), dict(_leaves(new.columns, ""))
        for path, kind in before.items():
            if path not in after:
                yield f"column {quoted(path)} is gone"
            elif after[path] != kind:
                yield f"column {quoted(path)} was {kind}, and is now {after[path]}"
        if not may_add:
            known = before.keys() | self.partition_by
            yield from (f"column {quoted(path)} is new" for path in after if path not in known)


def _leaves(columns: types.StructType, prefix: str) -> Iterator[tuple[str, str]]:
    for column in columns:
        if isinstance(column.dataType, types.StructType):
            yield from _leaves(column.dataType, f"{prefix}{column.name}.")
        else:
            yield prefix + column.name, _COLLATION.sub("", column.dataType.simpleString())
