"""Options that were set, but that the other options leave without effect."""

import logging
from collections.abc import Mapping
from typing import Literal

import typer

log = logging.getLogger(__name__)


def warn_of_unused(context: typer.Context, unused: Mapping[str, str | Literal[False]]) -> None:
    """`unused` maps a condition, in words, to the names of the options that it disables, or to False if it is unmet."""
    changed = {each.name: each for each in context.command.params if context.params[each.name or ""] != each.default}
    for when, names in unused.items():
        for option in (changed[name] for name in (names or "").split() if name in changed):
            log.warning("%s has no effect %s.", (option.secondary_opts or option.opts)[0], when)
