"""What a site does with a request: a listed query within its allowance, or a round of training."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.clients.local_data import LocalData
from fedsim.clients.protocol import Terms, answer
from fedsim.clients.query import QUERIES, Query, SumQuery, Takes, rows_of, scopes_of
from fedsim.errors import cause_of
from fedsim.federation.flower.client_app import TrainingNode
from fedsim.federation.flower.grids import LocalEngine, Node
from fedsim.federation.flower.query_app import QueryNode
from fedsim.runtime.progress import notice
from fedsim.sites.design import prepared
from fedsim.sites.link.relay import answer_message
from fedsim.sites.messages import Code, FlowerMessage, Refusal, SiteRequest
from fedsim.sites.site import scoring
from fedsim.sites.site.copies import write_copy, write_owners_report
from fedsim.sites.site.encoding_checks import require_row_by_row
from fedsim.sites.site.review import Review
from fedsim.sites.site.scoring import Trained
from fedsim.store.jobs import Jobs
from fedsim.training.design import Fold, whole_fold
from fedsim.training.encode import EncodedFold, local_data
from fedsim.training.federate import Federation
from fedsim.training.prepare import prepare_local_only
from fedsim.training.train import train_model
from fedsim.training.workspace import Workspace
from fedsim.types import TEST, TRAIN, ArrayDict, ModelId

_MASKING_EXCHANGES = 4


def _require(planned: Any) -> None:
    if not planned:
        raise Refusal(Code.OUT_OF_PLAN)


class Steps:
    """Computes a site's answers in one study.

    `recall` reads the site's stored state. A step adds to `kept`, which is stored with its reply.

    Under an ε the batches come from `secret`. Without noise the site draws from the study's seed, as a
    simulated client does.
    """

    def __init__(self, review: Review, secret: bytes, recall: Callable[[str], Any], results: Path) -> None:
        self.review, self.design, self._recall, self._results = review, review.design, recall, results
        self._secret = secret if review.noised else review.design.experiment.seed
        self._scopes = scopes_of(self.design.experiment, self.design.dataset)
        self._fold = self.design.folds[0]
        self._training: dict[int, TrainingNode] = {}
        self.kept: dict[str, Any] = {}

    def take(self, request: SiteRequest) -> Any:
        """Answer a request, or refuse it if the study does not allow it."""
        design, query, self.kept = self.design, request.query, {}
        _require(0 <= request.fold < len(self._scopes))
        self._fold = design.folds[request.fold] if request.fold < len(design.folds) else whole_fold(design)
        if query is None:
            return self._train(request)
        kind, is_sum = type(query), isinstance(query, SumQuery)
        _require(QUERIES.get(request.step) is kind and request.place)
        number, *exchange = request.place
        _require(1 <= number <= kind.allowance(self._scopes[request.fold]))
        _require(not self.review.noised or is_sum or query.public)
        _require(not request.by_site or (isinstance(query, SumQuery) and query.by_client))
        masked = is_sum and design.plan.masks_exact_sums and not request.by_site
        _require(len(exchange) == masked and all(1 <= stage <= _MASKING_EXCHANGES for stage in exchange))
        if query.takes == Takes.SITE:
            return query.run(self, np.random.default_rng(0))
        # The site bounds a sum and sizes its noise by itself, whatever the hub asks about.
        terms = Terms(design.plan, self._fold.sizes.mean(), design.experiment.clients, request.by_site)
        answering = partial(answer, query, terms=terms, number=number)
        site_data = self._data_for(query, request.encoding)
        if masked:
            return self._relay(
                QueryNode(answering, site_data, masked=True), request, f"{query.name} {number}"
            )
        return answering(site_data)

    def _data_for(self, query: Query, encoding: dict[str, Any] | None) -> LocalData:
        """Gather the rows that a query takes, encoded if it needs that."""
        fold, client = self._fold, self.review.client
        _require((encoding is not None) == query.takes.needs_encoding)
        encoded = None if encoding is None else self._checked_encoding(encoding)
        positions = {client: (fold.summed(rows_of(query)), fold.positions(TEST))}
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

    def _train(self, request: SiteRequest) -> bytes:
        """Take one of a round's Flower messages, as the client that a simulation would run."""
        fold, design = self._fold, self.design
        _require(fold.index < len(design.folds) and len(request.place) == 2)
        _require(0 <= request.place[0] <= design.experiment.rounds)
        if fold.index not in self._training:
            encoded, seed, client = self._encoded(fold), design.experiment.seed, self.review.client
            model = encoded.new_model(seed)
            federation = Federation(encoded, model, encoded.start(model, seed), design.plan, seed)
            [rows] = encoded.rows([fold.positions(TRAIN)], model)
            site_data = LocalData(client, fold.index, self._secret, rows, rows[:0], fold.records(client))
            self._training = {fold.index: TrainingNode(federation.client(site_data))}
        return self._relay(self._training[fold.index], request, "train")

    def _relay(self, node: Node, request: SiteRequest, subject: str) -> bytes:
        """Pass a request's Flower message to a node, and keep the node's new state."""
        message, key = request.message, f"client {request.fold} {subject}"
        if not isinstance(message, FlowerMessage):
            raise Refusal(Code.OUT_OF_PLAN)
        sent = (self._recall(key) or b"", message.kind, message.content)
        reply, self.kept[key] = answer_message(node, self.review.client, request.place[0], *sent)
        return reply

    def sizes(self) -> dict[str, Any]:
        review = self.review
        return {
            "rows": review.size,
            "tested": review.tested,
            "sizes": [rows for _, rows, _ in review.plans],
            "multipliers": [float(plan.multiplier) for plan, _, _ in review.plans],
            "other_classes": not review.noised and review.other_classes >= review.policy.min_cell,
        }

    def keep_encoding(self, encoding: dict[str, Any]) -> None:
        self._checked_encoding(encoding)
        self.kept[f"preparation {self._fold.index}"] = encoding

    def keep_model(self, weights: ArrayDict) -> None:
        self.kept[f"model {self._fold.index}"] = weights

    @cached_property
    def _federated_models(self) -> list[Trained]:
        return [
            Trained(self._encoded(fold), self._stored(f"model {fold.index}")) for fold in self.design.folds
        ]

    @cached_property
    def _local_only_models(self) -> list[Trained]:
        """Train the site's own model for each fold, as a simulation does. They stay here."""
        design, model, trained = self.design, ModelId("local_only", self.review.client), []
        workspace = Workspace(Jobs(self._results / "jobs"), LocalEngine())
        for fold in design.folds if design.experiment.alone else ():
            encoded = prepare_local_only(design, fold, self.review.client)
            trained.append(Trained(encoded, train_model(model, encoded, workspace).weights))
        return trained

    def scores(self) -> dict[str, Any]:
        review, federated = self.review, self._federated_models
        if review.withheld:
            self._report_to_owner(federated)
            return {"withheld": review.withheld}
        write_copy(review, self._results, federated, self._local_only_models)
        notice(f"The models of study {review.study_file.code} are in {self._results}.")
        return scoring.score_summary(review, federated, self._local_only_models, review.policy.min_cell)

    def _report_to_owner(self, federated: list[Trained]) -> None:
        """Store the models, and write the report for the site's owner.

        Whether this fails can depend on the rows, so the hub must not hear of it.
        """
        code = self.review.study_file.code
        try:
            write_copy(self.review, self._results, federated, [])  # It stays if the rest fails.
            notice(f"The models of study {code} are in {self._results}.")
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
