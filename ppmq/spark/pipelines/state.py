"""Describes what a query keeps in its state, from Spark's optimized plan.

Spark restores state by position and type alone, so two sums that change places would trade their totals.
Here each column is traced back to the payload, so that filters, aliases and formatting make no difference.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame

_LONGEST_SHOWN = 60
_SERIAL = re.compile(r"(lambda \w+|subquery|exists|list)#\d+L?")


@dataclass(frozen=True)
class Operator:
    """One step of a query that has state. Each key and value is an expression with its type."""

    kind: str
    keys: tuple[tuple[str, str], ...] = ()
    values: tuple[tuple[str, str], ...] = ()

    def shown(self, *, with_types: bool) -> str:
        def listed(expressions: Iterable[tuple[str, str]]) -> str:
            return ", ".join(
                _short(text) + (f" {kind.upper()}" if with_types else "") for text, kind in expressions
            )

        return f"{listed(self.values) or self.kind}{' by ' if self.keys else ''}{listed(self.keys)}"


def stateful_operators(rows: DataFrame) -> list[Operator]:
    spark = rows.sparkSession
    spark.conf.set("spark.sql.debug.maxToStringFields", 100_000)
    plan = spark._jsparkSession.sessionState().optimizer().execute(rows._jdf.queryExecution().analyzed())
    return list(_Tracer().operators(plan))


class _Tracer:
    def __init__(self) -> None:
        self._origins: dict[int, str] = {}  # Each column's id maps to its expression over the sources.

    def operators(self, node: Any) -> Iterator[Operator]:
        children, kind = _items(node.children()), node.nodeName()
        for child in children:
            yield from self.operators(child)
        if node.isStreaming() and (operator := self._operator(node, kind, children)):
            yield operator
        self._trace_output(node, kind, children)

    def _operator(self, node: Any, kind: str, children: list[Any]) -> Operator | None:
        if kind == "Aggregate":
            functions = (
                found
                for each in _items(node.aggregateExpressions())
                for found in _found(each, "AggregateExpression")
            )
            values = tuple(dict.fromkeys(self._typed(functions)))
            return Operator("distinct rows", self._typed(_items(node.groupingExpressions())), values)
        if kind.startswith("Deduplicate"):
            return Operator("distinct rows", self._typed(_items(node.keys())))
        if kind == "Join" and all(child.isStreaming() for child in children):
            columns = (column for child in children for column in _items(child.output()))
            return Operator("a join", self._typed(_items(node.condition().toList())), self._typed(columns))
        return Operator("a LIMIT") if kind == "GlobalLimit" else None

    def _trace_output(self, node: Any, kind: str, children: list[Any]) -> None:
        output = _items(node.output())
        if not children:
            self._origins |= {_id(column): f"`{column.name()}`" for column in output}
        elif kind in ("Union", "Expand"):
            rows = [child.output() for child in children] if kind == "Union" else _items(node.projections())
            for column, *choices in zip(output, *map(_items, rows), strict=True):
                self._origins[_id(column)] = " or ".join(sorted(set(map(self._text, choices))))
        elif kind == "Generate":
            for index, column in enumerate(_items(node.generatorOutput())):
                self._origins[_id(column)] = f"{self._text(node.generator())}[{index}]"
        else:
            aliases = (each for each in _items(node.expressions()) if each.nodeName() == "Alias")
            self._origins |= {_id(alias): self._text(alias.child()) for alias in aliases}

    def _typed(self, expressions: Iterable[Any]) -> tuple[tuple[str, str], ...]:
        return tuple((self._text(each), each.dataType().catalogString()) for each in expressions)

    def _text(self, expression: Any) -> str:
        if expression.nodeName() == "AttributeReference":
            return self._origins.get(_id(expression), expression.name())
        text = expression.toString()
        # A column with a watermark prints its delay, which is no part of the state.
        origins = {each.toString(): self._text(each) for each in _found(expression, "AttributeReference")}
        if origins:
            names = "|".join(map(re.escape, sorted(origins, key=len, reverse=True)))
            text = re.sub(names, lambda found: origins[found[0]], text)
        # A cast does not print its time zone.
        casts = (cast for cast in _found(expression, "Cast") if cast.needsTimeZone())
        return _SERIAL.sub(r"\1", text) + "".join({f" in {cast.timeZoneId().get()}" for cast in casts})


def _items(sequence: Any) -> list[Any]:
    return [sequence.apply(index) for index in range(sequence.size())]


def _id(column: Any) -> int:
    return int(column.exprId().id())


def _found(expression: Any, kind: str) -> Iterator[Any]:
    if expression.nodeName() == kind:
        yield expression
    for child in _items(expression.children()):
        yield from _found(child, kind)


def _short(text: str) -> str:
    if "precisetimestampconversion" in text:
        return "a window"
    text = text.replace("`", "").replace("count(1)", "count(*)")
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."
