"""Which adapters apply, and how strongly: the one rule that nodes, command and trainer follow.

1. Every adapter that the user gives applies, at its source's strength times its kind's.
2. The model's own fill the kinds that the user gave none of, unless the user's were trained without them.
3. A file whose training started from a model's adapter contains that adapter. However many do, it counts once.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import MagicTimeError
from ..util.files import expanded
from . import release
from .bases import WITH_ADAPTERS, base_of, is_base, owner_in, public_name
from .kinds import ADAPTER_KINDS, AdapterKind
from .models import FIRST_MINI, folder_named, own_adapters
from .sources import Source, adapters_in, parse_source

__all__ = ["Applied", "Source", "choose_adapters", "kinds_to_fill", "parse_source", "starting_adapters"]

log = logging.getLogger(__name__)


class Applied(NamedTuple):
    path: Path
    kind: AdapterKind
    strength: float


def choose_adapters(
    model: str,
    sources: Sequence[Source] = (),
    strengths: Mapping[AdapterKind, float] | None = None,
    fetch: Callable[[release.Published], Path] = release.fetch,
) -> list[Applied]:
    """The adapters to apply, in the order S, T, text. Nothing at strength 0 is listed, or downloaded."""
    strengths = dict.fromkeys(ADAPTER_KINDS, 1.0) | dict(strengths or {})
    if not all(map(math.isfinite, strengths.values())):
        raise MagicTimeError("An adapter's strength must be a finite number.")
    given = [Applied(path, kind, each.strength) for each in sources for kind, path in adapters_in(each.path).items()]
    filled = kinds_to_fill(model, [each.path for each in given])
    applied = []
    for kind in (kind for kind in ADAPTER_KINDS if strengths[kind]):
        chosen = [each for each in given if each.kind == kind]
        for owner, share in (
            {filler(model, [each.path for each in given]): 1.0} if kind in filled else repeats(model, chosen)
        ).items():
            chosen += [Applied(path, kind, share) for path in own_adapters(owner, [kind], fetch).values()]
        if not chosen and strengths[kind] != 1:
            log.warning("--%s-strength has no effect, because no %s adapter applies.", kind, kind)
        applied += [each._replace(strength=each.strength * strengths[kind]) for each in chosen if each.strength]
    return applied


def kinds_to_fill(model: str, files: Collection[Path]) -> list[AdapterKind]:
    """The kinds for which the model's own adapters go with the user's `files`."""
    if files and not any(expects_own(model, file) for file in files):
        return []
    given = {kind for file in files for kind in adapters_in(file)}
    return [kind for kind in ADAPTER_KINDS if kind not in given]


def filler(model: str, files: Collection[Path]) -> str:
    """Whose adapters fill those kinds."""
    return FIRST_MINI if any(owner_in(base_of(file), model) == FIRST_MINI for file in files) else model


def expects_own(model: str, file: Path) -> bool:
    """A file that states no base is taken for one of the model's own, converted or renamed."""
    base = base_of(file)
    if base.get("adapters") != "keep" or "model" not in base:
        return base.get("adapters") != "none"
    if not (same := is_base(model, base)):
        log.warning(
            "%s was trained on top of the adapters of %s. The model is %s, so they are left out.",
            *(file.name, public_name(base["model"]), public_name(model)),
        )
    return same


def repeats(model: str, chosen: Sequence[Applied]) -> dict[str, float]:
    """The negative strength at which a model's own adapter undoes its repeats in the `chosen` files of one kind."""
    shares = defaultdict(list)
    for each in chosen:
        if owner := contained_in(each, model):
            shares[owner].append(each.strength)
    surplus = {owner: math.fsum(strengths) - max(1.0, *strengths) for owner, strengths in shares.items()}
    return {owner: -amount for owner, amount in surplus.items() if amount > 0}


def contained_in(adapter: Applied, model: str) -> str | None:
    """The model whose own adapter this one is, or started its training from. Downloads nothing."""
    base = base_of(adapter.path)
    if base.get("contains") in WITH_ADAPTERS:
        return owner_in(base, base["contains"])
    if not base and adapter.path.match(release.ADAPTERS[adapter.kind].name):
        return "release"
    if base.get("adapters") == "keep" and "model" in base and is_base(model, base):
        return owner_in(base, model)
    own = own_adapters(model, [adapter.kind]).values() if folder_named(model) else ()
    return model if any(map(adapter.path.samefile, own)) else None


def starting_adapters(start_from: str, model: str, first_mini: bool = False) -> dict[AdapterKind, Path]:
    """What training continues from: the adapters of `release` or `mini`, or those that generating would apply."""
    if start_from in WITH_ADAPTERS:
        return own_adapters(FIRST_MINI if first_mini and start_from == "mini" else start_from)
    return {each.kind: each.path for each in choose_adapters(model, [Source(expanded(start_from))])}
