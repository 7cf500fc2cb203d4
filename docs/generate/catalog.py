"""Our targets with their options and parts, and what their plugins wrap."""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterator

import et_passkit
from docs.generate.markdown import code, prose, table
from et_passkit.contracts.spec import resolve
from et_passkit.planning.catalog import catalog
from et_passkit.planning.discovery import discover
from et_passkit.planning.target_options import options_of

_OURS = ("arm", "openvino", "qualcomm", "samsung", "xnnpack")
_PATCHES = {"The host": "et_passkit.toolchain", "xnnpack": "et_passkit.builtin.xnnpack"} | {
    name: f"et_passkit_{name}" for name in ("arm", "openvino", "qualcomm")
}


def page() -> Iterator[str]:
    yield "# Targets, options and parts"
    for family, targets in families().items():
        found = [catalog(target) for target in targets]
        options = {name: o for one in found for name, o in options_of(one.target).items()}
        parts = {
            (kind, name): offer.part.summary
            for one in found
            for kind in ("preset", "simulator", "cost_model")
            for name, offer in one.parts.offers[kind].items()
            if offer.distribution.removeprefix("et-passkit").lstrip("-") in ("", *_OURS)
        }
        yield from (f"## {family}", f"Targets: {code(targets)}.")
        yield table(("Option", "Meaning"), ((f"`{n}`", o.summary) for n, o in options.items()))
        yield table(("Part", "Kind", "Summary"), ((f"`{n}`", k, s) for (k, n), s in parts.items()))
    yield from _shared_parts()


def _shared_parts() -> Iterator[str]:
    offers = catalog("core").parts.offers
    ours = {
        kind: {n: o.part for n, o in offers[kind].items() if o.distribution == "et-passkit"}
        for kind in ("reader", "loader", "metric")
    }
    for kind in ("reader", "loader"):
        yield f"## {kind.title()}s"
        for name, part in ours[kind].items():
            cls = resolve(part.factory)
            files = f" Files: {code(cls.suffixes)}." if kind == "reader" else ""
            yield from (f"### {name}", f"{part.summary}.{files}", *prose(cls))
    yield "## Metrics"
    yield table(("Metric", "Summary"), ((f"`{n}`", p.summary) for n, p in ours["metric"].items()))


def wrapped() -> Iterator[str]:
    yield "# What we wrap"
    yield "Each plugin's `patches.py` lists what it [wraps or privately imports](internals.md)."
    for owner, package in _PATCHES.items():
        items = vars(importlib.import_module(f"{package}.patches")).values()
        internals = [item for item in items if isinstance(item, et_passkit.Internal)]
        yield f"## {owner}"
        yield table(
            ("Name", "Why"), ((f"`{i.address.partition(':')[2]}`", i.why) for i in internals)
        )


def families() -> dict[str, list[str]]:
    """Our targets. Arm's chips go by the first word of their names."""
    found: dict[str, list[str]] = {}
    for plugin in (plugin for plugin in discover() if plugin.name in _OURS):
        for chip in (plugin.target() or et_passkit.Target()).chips or [""]:
            family = re.sub(r"(-[um]).*", r"\1", chip) if plugin.name == "arm" else plugin.name
            found.setdefault(family, []).append(f"{plugin.name}:{chip}".rstrip(":"))
    return found
