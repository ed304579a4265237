"""The real sites as a study's clients: a request for each, and their answers in the order of the study."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedsim.clients.protocol import Clients, Terms
from fedsim.clients.query import Query, Released, Scope, SumQuery
from fedsim.errors import LinkError
from fedsim.federation.flower.masked_sums import unmasked
from fedsim.runtime.batching import Item, Result, call_batched, is_batching, map_batched
from fedsim.runtime.progress import notice
from fedsim.runtime.seeds import globals_restored
from fedsim.sites.design import asked_sites, preparation_of
from fedsim.sites.hub.comparing import compare_histograms, is_compared
from fedsim.sites.hub.replay import SentRequests
from fedsim.sites.link.relay import RelayEngine
from fedsim.sites.messages import MEANINGS, Code, FlowerMessage, SiteReply, SiteRequest, bundle, unbundle
from fedsim.sites.study_file import StudyFile
from fedsim.store.records import from_bytes, to_bytes
from fedsim.training.design import Design, Fold
from fedsim.training.encode import EncodedFold
from fedsim.wording import listed

Waiting = Callable[[list[int], float], None]
Carrier = Callable[[Mapping[int, bytes], Waiting], Mapping[int, bytes]]
"""Takes each site's requests there, and its replies back. It tells `Waiting` who is silent, and how long."""
VALUES_IN_STEP = 10_000_000
"""The most numbers that a site is made to hold at once, so that requests can share a round trip."""
_SUMS_BY_INPUT = 10_000
_NOTICE_AFTER_SECONDS = 10


class Sites:
    """Sends requests to a study's sites, and collects their answers.

    `wait` is how many seconds a site may be silent, as when it computes. A hub that can resume stores what
    it has `sent`. Within `map_batched`, the callers' requests share their round trips.
    """

    def __init__(
        self, study_file: StudyFile, carry: Carrier, wait: float, sent: SentRequests | None = None
    ) -> None:
        self.study_file, self._carry, self._wait, self._sent = study_file, carry, wait, sent
        self._last_silent: list[int] = []

    def ask(
        self,
        query: Query,
        fold: int = 0,
        number: int = 1,
        encoding: Any = None,
        by_site: bool = False,
        only: Sequence[int] = (),
    ) -> list[Any]:
        """Collect the answers to a query: of all sites, or `only` of these."""
        request = SiteRequest(self.study_file.digest, fold, [number], query, encoding, by_site=by_site)
        return list(self._send(dict.fromkeys(only or range(len(self.study_file.sites)), request)).values())

    def engine(self, fold: int) -> RelayEngine:
        """Make an engine that carries the Flower messages of a fold's training."""

        def exchange(place: list[int], messages: Mapping[int, FlowerMessage]) -> dict[int, bytes]:
            digest = self.study_file.digest
            requests = {own: SiteRequest(digest, fold, place, message=own) for own in set(messages.values())}
            return self._send({site: requests[message] for site, message in messages.items()})

        return RelayEngine(len(self.study_file.sites), exchange)

    def _send(self, asked: Mapping[int, SiteRequest]) -> dict[int, Any]:
        """Send each site its request and return the answers. Raises `LinkError` if any site refuses."""
        names = self.study_file.sites
        distinct = {id(request): request for request in asked.values()}  # Mostly all sites get the same.
        contents = {key: to_bytes(request) for key, request in distinct.items()}
        requests: Mapping[int, bytes] = {site: contents[id(request)] for site, request in asked.items()}
        if self._sent:
            requests = self._sent.as_first_sent(asked[min(asked)], requests)
        if is_batching():
            with globals_restored():  # The other callers seed them meanwhile.
                received = call_batched(self._exchange, requests)
        else:
            [received] = self._exchange([requests])
        replies: dict[int, SiteReply] = {site: from_bytes(received[site]) for site in asked}
        if refused := [
            f"{names[site]} refused: {_meaning(reply.code)}." for site, reply in replies.items() if reply.code
        ]:
            raise LinkError(
                f"{' '.join(refused)} The site's own log says more. Once that is fixed, run the same "
                "command again to resume."
            )
        return {site: reply.answer for site, reply in replies.items()}

    def _exchange(self, batch: list[Mapping[int, bytes]]) -> list[dict[int, bytes]]:
        """Carry several callers' requests in one round trip, and return each caller's replies by site."""
        self._last_silent = []
        sites = sorted({site for requests in batch for site in requests})
        bundles = {site: bundle(requests[site] for requests in batch if site in requests) for site in sites}
        replies = {site: unbundle(content) for site, content in self._carry(bundles, self._waiting).items()}
        return [{site: next(replies[site]) for site in requests} for requests in batch]

    def _waiting(self, silent: list[int], seconds: float) -> None:
        """Say which sites are silent, and give up once the time limit has passed."""
        names = listed([self.study_file.sites[site] for site in silent], 20)
        if seconds > self._wait:
            raise LinkError(
                f"No answer came from {names} within {self._wait:g} s (--wait). Each site must be running "
                "`python -m fedsim.site serve`, of the same release as this hub. Run the same command again "
                "to resume."
            )
        if seconds > _NOTICE_AFTER_SECONDS and silent != self._last_silent:
            self._last_silent = silent
            notice(f"Waiting for {names}.")


class SiteClients(Clients):
    """One fold's clients at real sites. They add all the noise, so the hub draws none."""

    def __init__(self, sites: Sites, design: Design, fold: Fold) -> None:
        super().__init__(Terms(design.plan, float(fold.sizes.mean())), fold.index, secret=0)
        self._sites, self._design_fold = sites, fold
        self._scope = Scope(design.experiment, design.dataset, fold.index)
        self._last_prepared: tuple[EncodedFold | None, Any] = None, None

    def sum(self, query: SumQuery, encoding: Any = None) -> Released:
        """Add up a sum. The histograms that can show a site's wrong unit come by site, and are compared."""
        study_file = self._sites.study_file
        if not (self._fold == 0 and query.leaves_by_site(self._scope) and is_compared(study_file, query)):
            return super().sum(query, encoding)
        by_site = self.each(query, encoding)
        counts, noise_sd = [own.total for own in by_site], by_site[0].noise_sd
        sizes = {
            study_file.sites[site]: int(self._design_fold.sizes[site])
            for site in self._design_fold.cohorts.members
        }
        compare_histograms(study_file, query, counts, noise_sd, sizes)
        return Released(np.sum(counts, axis=0), noise_sd * math.sqrt(len(counts)))

    def map(self, work: Callable[[Item], Result], items: Sequence[Item], reply_values: int) -> list[Result]:
        if len(items) * reply_values > VALUES_IN_STEP:
            return super().map(work, items, reply_values)
        return map_batched(work, items)

    def _answers(
        self, query: Query, encoding: EncodedFold | None, number: int, purpose: str, by_client: bool = False
    ) -> list[Any]:
        if encoding is not self._last_prepared[0]:
            self._last_prepared = encoding, encoding and preparation_of(encoding)
        preparation, asked = self._last_prepared[1], asked_sites(query, self._design_fold)
        return self._sites.ask(query, self._fold, number, preparation, by_client, asked)

    def _total(self, query: SumQuery, encoding: EncodedFold | None, number: int) -> tuple[np.ndarray, int]:
        answers = self._answers(query, encoding, number, "")
        [total] = unmasked(answers) if self._sites.study_file.masked else [np.sum(answers, axis=0)]
        return total, len(answers)


def trains_in_step(encoded: EncodedFold) -> bool:
    """Say whether the folds train together: a site must hold the rows and the reply of each at once."""
    design, inputs = encoded.design, math.prod(encoded.encoder.input_shape)
    if len(design.folds) < 2:
        return False
    start = encoded.start(encoded.model, design.experiment.seed, warm=False)
    weights = sum(array.size for array in start.values())
    # A Hessian is the square of the weights, and the histograms of a tree's level grow with the inputs.
    reply = max(weights**2, inputs * _SUMS_BY_INPUT) if encoded.model.trains_on_sums else weights
    return len(design.folds) * (int(encoded.fold.sizes.max()) * inputs + reply) <= VALUES_IN_STEP


def _meaning(code: Any) -> str:
    return MEANINGS.get(code, MEANINGS[Code.FAILED])
