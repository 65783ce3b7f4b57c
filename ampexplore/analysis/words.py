"""How numbers and lists are written in sentences."""

from __future__ import annotations


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024 or unit == "GiB":
            break
        nbytes /= 1024
    return f"{nbytes:,.0f} {unit}" if unit == "B" else f"{nbytes:,.1f} {unit}"


def flops(number: float) -> str:
    for prefix in ("", "k", "M", "G", "T", "P"):
        if number < 999.5 or prefix == "P":
            break
        number /= 1000
    return f"{figure(number)} {prefix}FLOPs"


def figure(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def percent(share: float) -> str:
    if share > 100:
        return "over 10,000%"
    return f"{share:,.0%}" if share >= 0.1 else f"{share * 100:.2g}%" if share >= 1e-5 else "0%"


def listing(items: list[str], most: int = 3) -> str:
    """As "a, b and c", or "a, b, c and 9 more"."""
    items = list(dict.fromkeys(items))
    if len(items) > most + 1:
        items = [*items[:most], f"{len(items) - most:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def capitalized(sentence: str) -> str:
    """With a capital if it begins with an article. Any other first word may be a name from the user's code."""
    if sentence.startswith(("the ", "a ", "an ")):
        return sentence[0].upper() + sentence[1:]
    return sentence


def as_consequence(sentence: str) -> str:
    """A sentence as it reads after that of its cause: "So the loss is NaN." """
    return f"So t{sentence[1:]}" if sentence.startswith("The ") else sentence
