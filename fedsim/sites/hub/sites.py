"""Asking the sites: a request for each, and their answers in the order of the study."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fedsim.errors import LinkError
from fedsim.runtime.progress import notice
from fedsim.sites.agreement import Agreement
from fedsim.sites.link.relay import RelayEngine
from fedsim.sites.messages import MEANINGS, Code, SiteReply, SiteRequest
from fedsim.store.records import from_bytes, to_bytes
from fedsim.wording import listed

Waiting = Callable[[list[int], float], None]
Carrier = Callable[[Mapping[int, bytes], Waiting], Mapping[int, bytes]]
"""Takes each site's request there, and its reply back. It tells `Waiting` who is silent, and for how long."""
_TELL_AFTER = 10


class Sites:
    """`wait` is the time limit for one request, in seconds. It includes the site's work."""

    def __init__(self, agreement: Agreement, carry: Carrier, wait: float) -> None:
        self._agreement, self._carry, self._wait = agreement, carry, wait
        self._told: list[int] = []

    def ask(
        self,
        step: str,
        fold: int = 0,
        place: Sequence[int] = (),
        of: Iterable[int] | None = None,
        **arguments: Any,
    ) -> list[Any]:
        """The answers of all sites, or `of` some, to one request."""
        asked = range(len(self._agreement.sites)) if of is None else of
        return list(self._ask_each(step, fold, place, dict.fromkeys(asked, arguments)).values())

    def engine(self, step: str, fold: int) -> RelayEngine:
        """For the rounds of one training."""
        return RelayEngine(
            len(self._agreement.sites), lambda place, each: self._ask_each(step, fold, place, each)
        )

    def _ask_each(
        self, step: str, fold: int, place: Sequence[int], arguments: Mapping[int, dict[str, Any]]
    ) -> dict[int, Any]:
        names, self._told = self._agreement.sites, []
        requests = {
            site: to_bytes(SiteRequest(self._agreement.digest, step, fold, list(place), own))
            for site, own in arguments.items()
        }
        sent = self._carry(requests, self._waiting)
        replies: dict[int, SiteReply] = {site: from_bytes(sent[site]) for site in arguments}
        if refused := [
            f"{names[site]} refused: {_meaning(each.code)}." for site, each in replies.items() if each.code
        ]:
            raise LinkError(
                f"{' '.join(refused)} The site's own log says more. Once that is mended, run the same "
                "command again to resume."
            )
        return {site: each.answer for site, each in replies.items()}

    def _waiting(self, silent: list[int], seconds: float) -> None:
        names = listed([self._agreement.sites[site] for site in silent], 20)
        if seconds > self._wait:
            raise LinkError(
                f"No answer came from {names} within {self._wait:g} s (--wait). Each site must be running "
                "`python -m fedsim.site serve`. Run the same command again to resume."
            )
        if seconds > _TELL_AFTER and silent != self._told:
            self._told = silent
            notice(f"Waiting for {names}.")


def _meaning(code: Any) -> str:
    return MEANINGS.get(code, MEANINGS[Code.FAILED])
