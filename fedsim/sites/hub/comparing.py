"""Comparing the sites' units at the hub, before training: by exact figures, or by noised histograms."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedsim.clients.private_scaling import NumberHistograms, octave_ends
from fedsim.clients.query import Query
from fedsim.clients.target import TargetHistogram
from fedsim.data.doubts import OpenQuestions, Question
from fedsim.data.tables.cells import as_list
from fedsim.data.tables.site_units import FEWEST_VALUES, Magnitude, constant_questions, unit_questions
from fedsim.sites.study_file import StudyFile

_ABOVE_NOISE, _LEAST_SEEN = 2.0, 0.5
_FEWEST_TO_JOIN = 32
_BEYOND_NOISE = {"gaussian": 5.0, "laplace": 10.0}
"""In SDs, what noise alone reaches in under one bin of a million."""
_OPENING = (
    "The sites' columns raise {}, so nothing was trained. An owner gives dataset.convert or dataset.missing "
    "to `approve`, and the coordinator gives dataset.confirm to `study`. Either needs a new study file, such "
    "as one with another seed."
)


def compare_magnitudes(study_file: StudyFile, answers: Sequence[dict[str, Any]]) -> None:
    """Raise the questions on the sites' answers to `Magnitudes`."""
    questions: list[Question] = []
    for name in answers[0]:
        by_site = {site: Magnitude(**own[name]) for site, own in zip(study_file.sites, answers, strict=True)}
        questions += unit_questions(name, by_site, _is_time(study_file, name))
        questions += () if _is_time(study_file, name) else constant_questions(name, by_site)
    _ask(study_file, questions, _OPENING)


def is_compared(study_file: StudyFile, query: Query) -> bool:
    """Return whether a query's answers are histograms of numbers that have no bounds."""
    return next(_histograms(study_file, query, ()), None) is not None


def compare_histograms(
    study_file: StudyFile, query: Query, answers: Sequence[np.ndarray], noise: float, sizes: Mapping[str, int]
) -> None:
    """Raise the questions on the sites' histograms of numbers that have no bounds. It spends no more ε."""
    questions: list[Question] = []
    beyond = _BEYOND_NOISE[study_file.resolved["privacy"]["mechanism"]]
    for name, ends, counts in _histograms(study_file, query, answers):
        sites = zip(sizes, counts, sizes.values(), strict=True)
        by_site = {site: noised_magnitude(own, ends, noise, beyond, rows) for site, own, rows in sites}
        questions += unit_questions(name, by_site, _is_time(study_file, name), binned=True)
    spent = " This study's ε stays spent; with dataset.bounds, `check` would have asked for free."
    _ask(study_file, questions, _OPENING + spent)


def _is_time(study_file: StudyFile, name: str) -> bool:
    return "event" in study_file.table and name == study_file.table["target"]


def _ask(study_file: StudyFile, questions: Iterable[Question], opening: str) -> None:
    confirmed = as_list(study_file.table.get("confirm"))
    if unanswered := [question for question in questions if question.column not in confirmed]:
        raise OpenQuestions(unanswered, {"confirm": confirmed}, opening)


def _histograms(
    study_file: StudyFile, query: Query, answers: Sequence[np.ndarray]
) -> Iterator[tuple[str, np.ndarray, Sequence[np.ndarray]]]:
    """List a query's histograms: the column, each bin's two ends, and each site's counts."""
    target = study_file.table["target"]
    if isinstance(query, NumberHistograms):
        for place, name in enumerate(query.columns):
            if study_file.columns[name] == "number":
                ends = None if query.ends is None else query.ends[place]
                yield name, bin_ends(ends, query.bins), [counts[place] for counts in answers]
    elif isinstance(query, TargetHistogram) and query.edges is None and not study_file.task["bounds"]:
        yield target, bin_ends(query.ends, query.bins), answers


def bin_ends(ends: np.ndarray | None, bins: int) -> np.ndarray:
    """Give the two ends of each of so many equal `bins` between the `ends`, or else of each octave."""
    if ends is None:
        return octave_ends()
    edges = np.linspace(ends[0], ends[1], bins + 1)
    return np.stack([edges[:-1], edges[1:]], axis=1)


def noised_magnitude(
    counts: np.ndarray, ends: np.ndarray, noise: float, beyond: float, rows: int
) -> Magnitude:
    """Estimate the size of a site's values from the bins around the fullest that stand above the noise.

    Together they must hold half of its `rows`, and lie `beyond` so many SDs of their noise. Where many
    narrow bins each hold too few, they are joined in pairs.
    """
    counts, middles = counts[: len(ends)], np.abs(ends.mean(axis=1))
    filled, peak = counts > _ABOVE_NOISE * noise, int(np.convolve(counts, [1, 2, 1], "same").argmax())
    runs = np.cumsum(~filled)
    kept = filled & (runs == runs[peak])
    has_zero = (ends[kept].prod(axis=1) <= 0).any()  # Its zeros cannot be told from small values.
    least = max(_LEAST_SEEN * rows, beyond * noise * math.sqrt(kept.sum()), FEWEST_VALUES)
    if not filled[peak] or counts[kept].sum() < least or has_zero:
        if len(ends) < _FEWEST_TO_JOIN or not np.allclose(np.ptp(ends, axis=1), np.ptp(ends[0])):
            return Magnitude(rows)
        even = len(ends) // 2 * 2
        joined = np.stack([ends[:even:2, 0], ends[1:even:2, 1]], axis=1)
        return noised_magnitude(
            counts[:even].reshape(-1, 2).sum(axis=1), joined, noise * 2**0.5, beyond, rows
        )
    logs, weights = np.log(middles[kept]), counts[kept] / counts[kept].sum()
    mean, within = weights @ logs, weights @ (np.ptp(ends[kept], axis=1) / middles[kept]) ** 2 / 12
    spread = math.sqrt(weights @ (logs - mean) ** 2 + within)
    # A bin does not tell where in it the values lie, and the tails are lost in the noise.
    of_noise = noise * np.linalg.norm(logs - mean) / counts[kept].sum()
    error = math.sqrt(spread**2 / counts[kept].sum() + of_noise**2 + within * weights.max() ** 2 / 2)
    return Magnitude(rows, float(mean), spread, error)
