"""What a site does with a request: a listed query within its allowance, or a round of training."""

import hashlib
import json
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.clients.local_data import LocalData
from fedsim.clients.protocol import Terms, answer
from fedsim.clients.query import QUERIES, Query, SumQuery, Takes, allowance_of, rows_of, scopes_of
from fedsim.errors import cause_of
from fedsim.federation.flower.client_app import TrainingNode
from fedsim.federation.flower.grids import LocalEngine
from fedsim.privacy.masks import Masks
from fedsim.privacy.plan import Over
from fedsim.runtime.progress import notice
from fedsim.sites.design import asked_sites, prepared
from fedsim.sites.link.relay import answer_message
from fedsim.sites.messages import Code, FlowerMessage, Refusal, SiteRequest
from fedsim.sites.site import scoring
from fedsim.sites.site.copies import write_copy, write_owners_report
from fedsim.sites.site.encoding_checks import require_row_by_row
from fedsim.sites.site.review import Review
from fedsim.sites.site.scoring import Trained
from fedsim.store.jobs import Jobs
from fedsim.store.records import to_bytes
from fedsim.training.design import Fold, whole_fold
from fedsim.training.encode import EncodedFold, local_data
from fedsim.training.federate import Federation
from fedsim.training.prepare import prepare_local_only
from fedsim.training.train import train_model
from fedsim.training.workspace import Workspace
from fedsim.types import TEST, TRAIN, ArrayDict, ModelId


def _require(planned: Any) -> None:
    if not planned:
        raise Refusal(Code.OUT_OF_PLAN)


class Steps:
    """Computes a site's answers in one study.

    `recall` reads the site's stored state. A step adds to `kept`, which is stored with its reply.

    Under an ε the batches come from `secret`. Without noise the site draws from the study's seed, as a
    simulated client does. `peers` has the secret that it shares with each other site of a roster.
    """

    def __init__(
        self,
        review: Review,
        secret: bytes,
        peers: Mapping[int, bytes],
        recall: Callable[[str], Any],
        results: Path,
        draws_report: bool = True,
    ) -> None:
        self._peers, self._draws_report = peers, draws_report
        self.review, self.design, self._recall, self._results = review, review.design, recall, results
        self._secret = secret if review.noised else review.design.experiment.seed
        self._scopes = scopes_of(self.design.experiment, self.design.dataset)
        self._allowance = cache(lambda step, fold: allowance_of(QUERIES[step], self._scopes[fold]))
        self._fold = self.design.folds[0]
        self._training: dict[int, TrainingNode] = {}
        self._last_data: tuple[Any, LocalData] | None = None
        self.kept: dict[str, Any] = {}

    def take(self, request: SiteRequest, digest: str) -> Any:
        """Answer a request, whose bytes have this digest, or refuse it if the study does not allow it."""
        design, query, self.kept = self.design, request.query, {}
        _require(0 <= request.fold < len(self._scopes))
        self._fold = design.folds[request.fold] if request.fold < len(design.folds) else self._whole_fold
        if query is None or query.takes == Takes.SITE:
            self._last_data = None  # Training and scoring encode their own copy of the rows.
        if query is None:
            return self._train(request, digest)
        kind, is_sum = type(query), isinstance(query, SumQuery)
        _require(QUERIES.get(request.step) is kind and len(request.place) == 1)
        [number], scope = request.place, self._scopes[request.fold]
        _require(1 <= number <= self._allowance(request.step, request.fold))
        if self.review.noised:  # The ledger was charged for the design's folds alone.
            _require(query.public or (is_sum and request.fold < len(design.folds)))
        _require(not request.by_site or (isinstance(query, SumQuery) and query.leaves_by_site(scope)))
        if query.takes == Takes.SITE:
            reply = query.run(self, np.random.default_rng(0))
            if self.kept:
                self.kept[f"kept requests {request.fold}"] = [*self._kept_requests(request.fold), digest]
            return reply
        # The site bounds a sum and sizes its noise by itself, whatever the hub asks about.
        asked = asked_sites(query, self._fold)
        _require(self.review.client in asked)
        terms = Terms(design.plan, self._fold.sizes.mean(), len(asked), request.by_site)
        site_data = self._data_for(query, request.encoding)
        site_data = replace(site_data, least_summed=self.review.least_summed(request.by_site))
        own = answer(query, site_data, terms, number)
        if not (isinstance(query, SumQuery) and self.review.study_file.masked) or request.by_site:
            return own
        noise = terms.release(query, number).client_noise.scale if design.plan.enabled else 0.0
        return self._masked([own], request, digest, asked, noise)

    @cached_property
    def _whole_fold(self) -> Fold:
        return whole_fold(self.design)

    def _kept_requests(self, fold: int) -> list[str]:
        """List the digests of the requests that gave the site something to keep for this fold.

        Those of other folds have no part in its replies, and may come in another order after a resume.
        """
        return self._recall(f"kept requests {fold}") or []

    def _masked(
        self,
        arrays: Sequence[np.ndarray],
        request: SiteRequest,
        digest: str,
        cohort: Iterable[int],
        noise: float,
    ) -> bytes:
        """Mask arrays, so that they show only in the total of the `cohort`'s replies to this very request.

        The study's digest covers its roster. The others must also have been given the same models and
        encodings to keep, and must size their noise alike, or the shares would not add up to the whole.
        """
        client, members = self.review.client, sorted(cohort)
        _require(client in members)
        slot = [request.study, request.step, request.fold, request.place]
        context = [*slot, digest, self._kept_requests(request.fold), members, f"{noise:.2e}"]
        secrets = {peer: self._peers[peer] for peer in members if peer != client}
        masks = Masks(client, secrets, hashlib.sha256(json.dumps(context).encode()).digest())
        return to_bytes(masks.hide(arrays))

    def _data_for(self, query: Query, encoding: dict[str, Any] | None) -> LocalData:
        """Give the rows that a query takes. A fit asks for the same many times, so the last are kept."""
        # The pickle is only compared, and never loaded. It takes a twentieth of the time of `to_bytes`.
        key = (self._fold.index, query.takes, rows_of(query), pickle.dumps(encoding))
        if self._last_data is None or self._last_data[0] != key:
            self._last_data = None  # Never two sets of rows at once.
            self._last_data = key, self._gathered(query, encoding)
        return self._last_data[1]

    def _gathered(self, query: Query, encoding: dict[str, Any] | None) -> LocalData:
        """Gather the rows that a query takes, encoded if it needs that."""
        fold, client = self._fold, self.review.client
        _require((encoding is not None) == query.takes.needs_encoding)
        encoded = None if encoding is None else self._checked_encoding(encoding)
        # A site that is held out has only test rows, and its units are compared by those.
        over = Over.ALL if client in fold.cohorts.held_out else rows_of(query)
        positions = {client: (fold.summed(over), fold.positions(TEST))}
        [site_data] = local_data(self.design, fold, encoded, query.takes, positions, self._secret)
        return replace(
            site_data, records=fold.records(client, rows_of(query)), least=self.review.policy.min_named
        )

    def _checked_encoding(self, encoding: dict[str, Any]) -> EncodedFold:
        encoded = prepared(self.design, self._fold, encoding)
        if self.review.noised:
            require_row_by_row(encoded)
        return encoded

    def _stored(self, key: str) -> Any:
        _require((value := self._recall(key)) is not None)
        return value

    def _encoded(self, fold: Fold) -> EncodedFold:
        return prepared(self.design, fold, self._stored(f"preparation {fold.index}"))

    def _train(self, request: SiteRequest, digest: str) -> bytes:
        """Take one of a round's Flower messages, as the client that a simulation would run."""
        fold, design = self._fold, self.design
        # A GLM's budget is spent on its sums, and pays for no round.
        _require(design.experiment.rounds and not design.plan.training_sums and len(request.place) == 2)
        _require(0 <= request.place[0] <= design.experiment.rounds)
        _require(self.review.client not in fold.cohorts.held_out)
        if fold.index not in self._training:
            encoded, seed, client = self._encoded(fold), design.experiment.seed, self.review.client
            model = encoded.new_model(seed)
            federation = Federation(encoded, model, encoded.start(model, seed), design.plan, seed)
            [rows] = encoded.rows([fold.positions(TRAIN)], model)
            site_data = LocalData(client, fold.index, self._secret, rows, rows[:0], fold.records(client))
            self._training[fold.index] = TrainingNode(federation.client(site_data))
        node, key, server_round = self._training[fold.index], f"client {fold.index} train", request.place[0]
        if self.review.study_file.masked:
            cohort, noise = fold.cohorts.asked(server_round), design.plan.multiplier
            node = replace(
                node, mask=partial(self._masked, request=request, digest=digest, cohort=cohort, noise=noise)
            )
        if not isinstance(message := request.message, FlowerMessage):
            raise Refusal(Code.OUT_OF_PLAN)
        sent = (self._recall(key) or b"", message.kind, message.content)
        reply, self.kept[key] = answer_message(node, self.review.client, server_round, *sent)
        return reply

    def sizes(self) -> dict[str, Any]:
        review = self.review
        return {
            "rows": review.size,
            "tested": review.tested,
            "sizes": [rows for _, rows, _ in review.plans],
            "multipliers": [float(plan.multiplier) for plan, _, _ in review.plans],
            "confirmed": review.consent.roster,
            "other_classes": not review.noised and review.other_classes >= review.policy.min_cell,
        }

    def keep_encoding(self, encoding: dict[str, Any]) -> None:
        self._checked_encoding(encoding)
        self.kept[f"preparation {self._fold.index}"] = encoding

    def keep_model(self, weights: ArrayDict) -> None:
        self.kept[f"model {self._fold.index}"] = weights
        self._training.pop(self._fold.index, None)  # It holds the fold's encoded rows.

    def _trained(self, fold: Fold) -> Trained:
        return Trained(self._encoded(fold), self._stored(f"model {fold.index}"))

    @cached_property
    def _federated_models(self) -> list[Trained]:
        return [self._trained(fold) for fold in self.design.folds]

    @property
    def _final_model(self) -> list[Trained]:
        """The model that was trained on all rows after the folds, if there is one."""
        return [self._trained(self._whole_fold)] if len(self._scopes) > len(self.design.folds) else []

    @cached_property
    def _local_only_models(self) -> list[Trained]:
        """Train the site's own model for each fold, as a simulation does. They stay here."""
        design, model, trained = self.design, ModelId("local_only", self.review.client), []
        workspace = Workspace(Jobs(self._results / "jobs"), LocalEngine())
        for fold in design.folds if design.experiment.alone and design.experiment.folds else ():
            encoded = prepare_local_only(design, fold, self.review.client)
            trained.append(Trained(encoded, train_model(model, encoded, workspace).weights))
        return trained

    def scores(self) -> dict[str, Any]:
        review, federated = self.review, self._federated_models
        if review.withheld:
            self._report_to_owner(federated)
            return {"withheld": review.withheld}
        write_copy(review, self._results, [*federated, *self._final_model], self._local_only_models)
        notice(f"The models of study {review.study_file.code} are in {self._results}.")
        return scoring.score_summary(review, federated, self._local_only_models, review.policy.min_cell)

    def _report_to_owner(self, federated: list[Trained]) -> None:
        """Store the models, and write the report for the site's owner.

        Whether this fails can depend on the rows, so the hub must not hear of it.
        """
        code = self.review.study_file.code
        try:
            # First by themselves, so that the models stay if the rest fails.
            write_copy(self.review, self._results, [*federated, *self._final_model], [])
            notice(f"The models of study {code} are in {self._results}.")
            if not (self.review.tested and self._draws_report):
                return
            page = write_owners_report(self.review, self._results, federated, self._local_only_models)
            notice(f"This site's scores stay here, in {page}.")
        except Exception as error:
            notice(f"Warning: This site's own report on study {code} could not be made: {cause_of(error)}")

    def input_moments(self) -> ArrayDict:
        if self.review.withheld:
            return {}
        return scoring.input_moments(self.review, self._federated_models[self._fold.index])

    def explanations(self, backgrounds: list[np.ndarray]) -> dict[str, Any]:
        review = self.review
        if review.withheld:
            return {}
        return scoring.explanation_summary(
            review, self._federated_models, self._local_only_models, backgrounds, review.policy.min_cell
        )
