"""The real sites as a study's clients: a request for each, and their answers in the order of the study."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedsim.clients.private_scaling import NumberHistograms
from fedsim.clients.protocol import Clients, Terms
from fedsim.clients.query import Query, SumQuery
from fedsim.clients.target import TargetHistogram
from fedsim.errors import LinkError
from fedsim.federation.flower.query_app import masked_total
from fedsim.runtime.progress import notice
from fedsim.sites.design import preparation_of
from fedsim.sites.hub.comparing import compare_histograms
from fedsim.sites.link.relay import RelayEngine
from fedsim.sites.messages import MEANINGS, Code, FlowerMessage, SiteReply, SiteRequest
from fedsim.sites.study_file import StudyFile
from fedsim.store.records import from_bytes, to_bytes
from fedsim.training.design import Design, Fold
from fedsim.training.encode import EncodedFold
from fedsim.wording import listed

Waiting = Callable[[list[int], float], None]
Carrier = Callable[[Mapping[int, bytes], Waiting], Mapping[int, bytes]]
"""Takes each site's request there, and its reply back. It tells `Waiting` who is silent, and for how long."""
_NOTICE_AFTER_SECONDS = 10


class Sites:
    """Sends requests to a study's sites, and collects their answers.

    `wait` is the time limit for one request, in seconds. It includes the site's work.
    """

    def __init__(self, study_file: StudyFile, carry: Carrier, wait: float) -> None:
        self.study_file, self._carry, self._wait = study_file, carry, wait
        self._last_silent: list[int] = []

    def ask(
        self, query: Query, fold: int = 0, number: int = 1, encoding: Any = None, by_site: bool = False
    ) -> list[Any]:
        """Collect all sites' answers to a query."""
        request = SiteRequest(self.study_file.digest, fold, [number], query, encoding, by_site=by_site)
        return list(self._send(dict.fromkeys(range(len(self.study_file.sites)), request)).values())

    def engine(self, fold: int, query: Query | None = None, encoding: Any = None) -> RelayEngine:
        """Make an engine that carries Flower's messages: of a fold's training, or of a masked `query`."""

        def exchange(place: list[int], messages: Mapping[int, FlowerMessage]) -> dict[int, bytes]:
            request = SiteRequest(self.study_file.digest, fold, place, query, encoding)
            return self._send({site: replace(request, message=message) for site, message in messages.items()})

        return RelayEngine(len(self.study_file.sites), exchange)

    def _send(self, asked: Mapping[int, SiteRequest]) -> dict[int, Any]:
        """Send each site its request and return the answers. Raises `LinkError` if any site refuses."""
        names, self._last_silent = self.study_file.sites, []
        requests = {site: to_bytes(request) for site, request in asked.items()}
        sent = self._carry(requests, self._waiting)
        replies: dict[int, SiteReply] = {site: from_bytes(sent[site]) for site in asked}
        if refused := [
            f"{names[site]} refused: {_meaning(reply.code)}." for site, reply in replies.items() if reply.code
        ]:
            raise LinkError(
                f"{' '.join(refused)} The site's own log says more. Once that is fixed, run the same "
                "command again to resume."
            )
        return {site: reply.answer for site, reply in replies.items()}

    def _waiting(self, silent: list[int], seconds: float) -> None:
        """Say which sites are silent, and give up once the time limit has passed."""
        names = listed([self.study_file.sites[site] for site in silent], 20)
        if seconds > self._wait:
            raise LinkError(
                f"No answer came from {names} within {self._wait:g} s (--wait). Each site must be running "
                "`python -m fedsim.site serve`. Run the same command again to resume."
            )
        if seconds > _NOTICE_AFTER_SECONDS and silent != self._last_silent:
            self._last_silent = silent
            notice(f"Waiting for {names}.")


class SiteClients(Clients):
    """One fold's clients at real sites. Each adds its own whole noise, so the hub draws none."""

    def __init__(self, sites: Sites, design: Design, fold: Fold) -> None:
        super().__init__(Terms(design.plan, float(fold.sizes.mean())), fold.index, secret=0)
        self._sites, self._all = sites, range(design.experiment.clients)
        self._sizes = fold.sizes.tolist()

    def _answers(
        self, query: Query, encoding: EncodedFold | None, number: int, purpose: str, by_client: bool = False
    ) -> list[Any]:
        answers = self._sites.ask(query, self._fold, number, encoding and preparation_of(encoding), by_client)
        if isinstance(query, NumberHistograms | TargetHistogram) and self._fold == 0:
            noise = self.terms.release(query, number).client_noise.noise_sd
            compare_histograms(self._sites.study_file, query, answers, noise, self._sizes)
        return answers

    def _total(self, query: SumQuery, encoding: EncodedFold | None, number: int) -> tuple[np.ndarray, int]:
        if not self.terms.plan.masks_exact_sums:
            return np.sum(self._answers(query, encoding, number, ""), axis=0), len(self._all)
        grid = self._sites.engine(self._fold, query, encoding and preparation_of(encoding)).connect(())
        return masked_total(grid, self._all, number, self.terms.plan.settings.colluding), len(self._all)


def _meaning(code: Any) -> str:
    return MEANINGS.get(code, MEANINGS[Code.FAILED])
