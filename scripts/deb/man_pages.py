"""Writes a man page for the command and for each of its verbs into the folder that is given."""

import sys
from importlib.metadata import version

import click
from click_man.core import write_man_pages

from ppmq.cli import _ppmq

# click-man looks only at the verbs that are loaded.
verbs = {name: _ppmq.get_command(click.Context(_ppmq), name) for name in _ppmq.list_commands(None)}
group = click.Group("ppmq", verbs, params=_ppmq.params, help=_ppmq.help)
write_man_pages("ppmq", group, version=version("ppmq"), target_dir=sys.argv[1])
