"""The public names, which are kept for ever. `python -m tests.test_surface` adds new ones to surface.txt."""

import ast
import inspect
from argparse import ArgumentParser
from pathlib import Path
from typing import Unpack, get_args, get_origin

import click
from msgspec import inspect as types

import ppmq
from ppmq.cli import _ppmq
from ppmq.client.messages import Fields
from ppmq.client.worker.decorator import Handler
from ppmq.config.settings import Settings
from ppmq.engine.commands import COMMANDS
from ppmq.protocol.errors import Code
from ppmq.protocol.frames import Frame

LISTING = Path(__file__).with_name("surface.txt")
# Programs get these from ppmq, so their constructors are not public.
GIVEN = {*ppmq.aio.__all__, "Handler", "LoggedMessage", "StoredMessage", "Task", "TaskCall"}
PROTOCOLS = {"__enter__", "__iter__", "__next__", "__aenter__", "__aiter__", "__anext__", "__await__"}


def parameters(function):
    """Each with its position, if it has one, and its default."""
    given = [
        p for p in inspect.signature(function).parameters.values() if p.name != "self" and p.name[0] != "_"
    ]
    for place, p in enumerate(given, 1):
        if get_origin(p.annotation) is Unpack:
            yield from get_args(p.annotation)[0].__annotations__
        elif p.kind is p.VAR_KEYWORD:
            yield "**"
        else:
            default = "" if p.default is p.empty else f"={p.default!r}"
            yield f"{p.name}{default}" if p.kind is p.KEYWORD_ONLY else f"{place}:{p.name}{default}"


def members(cls):
    """With those that its methods assign."""
    names = set()
    for base in (base for base in cls.__mro__ if base.__module__.startswith("ppmq")):
        names.update(vars(base), inspect.get_annotations(base))
        for node in ast.walk(ast.parse(inspect.getsource(base))):
            match node:
                case ast.Attribute(value=ast.Name("self"), ctx=ast.Store()):
                    names.add(node.attr)
    return sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS)


def of_python(owner, thing):
    if inspect.isfunction(thing):
        yield f"{owner}()", parameters(thing)
    elif thing is ppmq.Endpoint:
        yield owner, ["address"]
    elif inspect.isclass(thing):
        found = {name: getattr(thing, name, None) for name in members(thing)}
        yield owner, (f"await:{name}" if inspect.iscoroutinefunction(found[name]) else name for name in found)
        yield owner, (f"is:{base.__name__}" for base in thing.__mro__[1:] if base.__name__ in ppmq.__all__)
        if thing.__name__ not in GIVEN and thing not in (ppmq.Error, ppmq.Closed, ppmq.ClaimStore):
            yield f"{owner}()", parameters(thing)
        if not owner.startswith("ppmq.aio"):  # a test holds those to the blocking ones
            for name, member in found.items():
                yield from of_python(f"{owner}.{name}", member)


def of_verb(owner, command):
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    yield owner, (f"{place}:{p.human_readable_name}" for place, p in enumerate(arguments, 1))
    options = [p for p in command.params if isinstance(p, click.Option)]
    yield owner, (flag if p.is_flag else f"{flag}=" for p in options for flag in p.opts)
    if isinstance(command, click.Group):
        yield owner, (verbs := command.list_commands(None))
        for verb in verbs:
            yield from of_verb(f"{owner} {verb}", command.get_command(None, verb))


def of_type(owner, kind):
    match kind:
        case types.StructType():
            yield owner, (*(f.encode_name for f in kind.fields), *getattr(kind.cls, "ignored_keys", ()))
            for field in kind.fields:
                yield from of_type(f"{owner}.{field.encode_name}", field.type)
        case types.UnionType():
            for member in kind.types:
                yield from of_type(owner, member)
        case types.CollectionType():
            yield from of_type(owner, kind.item_type)
        case types.DictType():
            yield from of_type(owner, kind.value_type)
        case types.LiteralType():
            yield owner, kind.values


def of_django():
    from ppmq.django.declarations import Task
    from ppmq.django.management.commands.ppmq_worker import Command
    from ppmq.django.options import Options

    yield "ppmq.django", ppmq.django.__all__
    yield "ppmq.django OPTIONS", inspect.get_annotations(Options)
    yield "ppmq.django @task", inspect.get_annotations(Task)
    Command().add_arguments(parser := ArgumentParser(add_help=False))
    yield "$ manage.py ppmq_worker", (f"{flag}=" for flag in parser._option_string_actions)


def surface():
    for module in (ppmq, ppmq.aio, ppmq.spark, ppmq.testing):
        yield module.__name__, module.__all__
        for name in module.__all__:
            yield from of_python(f"{module.__name__}.{name}", getattr(module, name))
    yield from of_python("ppmq.Worker()(function)", Handler)
    yield from of_verb("$ ppmq", _ppmq)
    yield from of_django()
    for owner, struct in (("config", Settings), ("frame", Frame), ("delivery.messages", Fields)):
        yield from of_type(owner, types.type_info(struct))
    yield "frame.command", COMMANDS
    yield "reply.error.code", (code.value for code in Code)


def pairs(lines):
    return [(owner, word) for owner, words in lines for word in words]


def listed():
    lines = (line.partition(": ") for line in LISTING.read_text().splitlines())
    return pairs((owner, words.split()) for owner, _, words in lines)


def test_nothing_public_is_removed_or_renamed():
    assert sorted(set(listed()) - set(pairs(surface()))) == []


def test_nothing_becomes_public_by_accident():
    new = sorted(set(pairs(surface())) - set(listed()))
    assert new == [], "if these are meant to be kept for ever, run: python -m tests.test_surface"


def test_the_asyncio_client_takes_what_the_blocking_one_does():
    for name in ppmq.aio.__all__:
        blocking, awaited = (
            {pair for pair in pairs(of_python(name, getattr(module, name))) if pair[0].endswith("()")}
            for module in (ppmq, ppmq.aio)
        )
        assert awaited == blocking


def test_type_checkers_see_the_names_that_load_lazily():
    nodes = ast.walk(ast.parse(inspect.getsource(ppmq)))
    assert sorted(node.asname for node in nodes if isinstance(node, ast.alias) and node.asname) == dir(ppmq)


if __name__ == "__main__":
    words = {}
    for owner, word in dict.fromkeys(listed() + pairs(surface())):
        words.setdefault(owner, []).append(word)
    LISTING.write_text("".join(f"{owner}: {' '.join(words[owner])}\n" for owner in sorted(words)))
