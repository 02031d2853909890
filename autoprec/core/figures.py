"""Numbers as messages show them."""

from __future__ import annotations


def number(value: float) -> str:
    """A magnitude as messages show it: 65,504 or 1.2e-07."""
    return f"{value:,.0f}" if 1 <= value < 1e10 else f"{value:.3g}"


def percent(fraction: float) -> str:
    """An error as messages show it: 67%, 2.5% or under 0.1%."""
    return f"{fraction:,.0%}" if fraction >= 0.1 else f"{fraction:.1%}" if fraction >= 5e-4 else "under 0.1%"


def size(count: float) -> str:
    """Bytes as messages show them: 1.5 GiB or 0.25 MiB."""
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.2f} MiB"


def against_stock(ratio: float) -> str:
    """A time as a multiple of stock's, to go before "stock's": 12% longer than, or 2.5 times as long as."""
    if abs(ratio - 1) < 0.03:
        return "about as long as"
    if ratio >= 2:
        return f"{ratio:.1f} times as long as"
    return f"{ratio - 1:.0%} longer than" if ratio > 1 else f"{1 - ratio:.0%} less time than"
