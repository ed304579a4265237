"""The requests that a hub has sent, stored so that it sends the very same bytes when it resumes.

A site answers only the first request for each step: a second could cancel its noise. A hub that resumes with
another NumPy or processor works a request out anew, and may differ in the last digit.
"""

import zlib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.errors import LinkError
from fedsim.sites.link.relay import message_values
from fedsim.sites.messages import FlowerMessage, SiteRequest
from fedsim.store.records import from_bytes, recall, write_record
from fedsim.study.source import fedsim_digest
from fedsim.study.summary import versions
from fedsim.wording import file_name

_ROUNDING, _NEGLIGIBLE = 1e-4, 1e-9
"""How far rounding moves a value: a share of its array's largest, and a little more for zeros."""


class SentRequests:
    """One study's requests, with a file in `folder` for each exchange."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._software = folder, versions() | {"fedsim": fedsim_digest()}

    def as_first_sent(self, slot: SiteRequest, requests: Mapping[int, bytes]) -> Mapping[int, bytes]:
        """Store the sites' requests for this step, fold and place, or return those that are stored for it.

        Raises `LinkError` if they differ by more than rounding: the replies would answer another question.
        """
        path = self._folder / f"{slot.fold}-{file_name(slot.step, *map(str, slot.place))}.safetensors"
        if (stored := recall(path)) is None:
            distinct = list(dict.fromkeys(requests.values()))  # Mostly all sites get the same.
            places = {site: distinct.index(request) for site, request in requests.items()}
            write_record(path, [self._software, places, [zlib.compress(request, 1) for request in distinct]])
            return requests
        software, places, compressed = stored
        distinct = [zlib.decompress(request) for request in compressed]
        first = {site: distinct[place] for site, place in places.items()}
        if first.keys() != requests.keys() or not all(
            _is_same_request(*pair) for pair in {(first[site], requests[site]) for site in first}
        ):
            changed = [
                f"{name} {then}" for name, then in software.items() if self._software.get(name) != then
            ]
            remedy = f"with {', '.join(changed)}, as when" if changed else "on the machine where"
            raise LinkError(
                f"This hub would now ask the sites something else than it did before, at the step "
                f"'{slot.step}' of fold {slot.fold + 1}, and they answer only the first. It was not sent. To "
                f"finish the study, run the same command {remedy} it began."
            )
        return first


def _is_same_request(first: bytes, second: bytes) -> bool:
    try:
        return first == second or equal_but_for_rounding(from_bytes(first), from_bytes(second))
    except (KeyError, TypeError):  # Another release stored it, with queries that this one lacks.
        return False


def equal_but_for_rounding(first: Any, second: Any) -> bool:
    """Compare two records. Floats may differ by rounding, and nothing else at all."""
    if type(first) is not type(second):
        return False
    if isinstance(first, FlowerMessage):
        first, second = ([message.kind, message_values(message.content)] for message in (first, second))
    elif is_dataclass(first):
        first, second = ([getattr(one, field.name) for field in fields(one)] for one in (first, second))
    elif isinstance(first, dict):
        first, second = ([list(item) for item in one.items()] for one in (first, second))
    if isinstance(first, list):
        return len(first) == len(second) and all(map(equal_but_for_rounding, first, second))
    if not isinstance(first, float | np.ndarray):
        return bool(first == second)
    first, second = np.asarray(first), np.asarray(second)
    if first.dtype.kind != "f" or first.shape != second.shape:
        return np.array_equal(first, second)
    largest = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, rtol=0, atol=_ROUNDING * largest + _NEGLIGIBLE, equal_nan=True)
