"""Durations and sizes as options. Each needs its unit: a bare 30 taken for seconds erases all."""

import re
from collections.abc import Callable
from decimal import Decimal

import click

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_BYTES = {"b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def _quantity(text: str, units: dict[str, int], spell: Callable[[str], str], like: str) -> Decimal:
    match = re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]+)?)\s*([A-Za-z]+)\s*", text)
    if match is None or spell(match[2]) not in units:
        raise click.BadParameter(f"{text!r} must be a number and a unit, like {like}")
    return Decimal(match[1]) * units[spell(match[2])]


def duration(text: str) -> float:
    """Seconds. A capital M is refused, since it could mean months."""
    return float(
        _quantity(
            text, _SECONDS, lambda u: u if u == "M" else u.lower(), "45s, 30m, 12h, 30d or 2w"
        )
    )


def size(text: str) -> int:
    return int(_quantity(text, _BYTES, str.lower, "500MB, 10GB or 2GiB"))
