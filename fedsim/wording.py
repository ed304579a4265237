"""Counts, lists, codes and file names as text."""

import re
from collections.abc import Sequence


def counted(count: int, noun: str, plural: str = "") -> str:
    """Write a count with its noun, as in "1 row" or "2,000 rows"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(items: Sequence[str], most: int = 6) -> str:
    """Join items as in "a, b and c", or "a, b and 9 more"."""
    shown = [*items[: most - 1], f"{len(items) - most + 1} more"] if len(items) > most else list(items)
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def printable(text: str) -> str:
    """Put spaces in place of the control characters in a line, which a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def file_name(*parts: str) -> str:
    """Make a name for a figure's or a table's files from a stem and labels.

    The page numbers any that clash.
    """
    joined = "_".join(parts).lower().replace("ε", "eps").replace("∞", "inf")
    return re.sub(r"[^a-z0-9]+", "_", joined).strip("_")[:100]


def study_code(digest: str) -> str:
    """Give the start of a study file's digest, which people compare."""
    return digest[:16]
