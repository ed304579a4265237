"""The steps of a study that a site takes on request. They are all that it can be asked to do."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.analyses.coefficients import SummingModel, exact_rows, whole_fold
from fedsim.data.client_data import BoundedSum, ClientData, Question
from fedsim.data.encoding.centring import table_sums
from fedsim.data.encoding.task_fitting import TargetHistogram, TargetSums
from fedsim.errors import cause_of
from fedsim.federation.flower.client_app import TrainingNode
from fedsim.federation.flower.grids import LocalEngine
from fedsim.federation.queries import GroupSizes, NoisedSum
from fedsim.models.glm.family import GlmModel
from fedsim.models.glm.sums import KINDS
from fedsim.runtime.progress import notice
from fedsim.settings.summed import learns_from_sums
from fedsim.sites.design import prepared
from fedsim.sites.link.relay import answer_message
from fedsim.sites.messages import Code, Refusal, SiteRequest
from fedsim.sites.scaling import summarise_columns
from fedsim.sites.site import scoring
from fedsim.sites.site.copies import write_copy, write_owners_report
from fedsim.sites.site.preparation import require_row_by_row
from fedsim.sites.site.review import Review
from fedsim.sites.site.scoring import Trained
from fedsim.store.jobs import Jobs
from fedsim.training.design import Fold
from fedsim.training.encode import EncodedFold, encode_exactly
from fedsim.training.federate import Federation
from fedsim.training.train import train_model
from fedsim.training.workspace import Workspace
from fedsim.types import TRAIN, ModelId, Request, Rows

_Table = dict[str, Callable[..., Any]]
_EXACT_SUMS = 2
_MOST_TOTALS = 250
"""Rounds for the coefficients: two fits of up to 100 Newton steps."""


def _require(planned: Any) -> None:
    if not planned:
        raise Refusal(Code.OUT_OF_PLAN)


class Steps:
    """`recall` reads the site's stored state. A step adds to `kept`, which is stored with its reply.

    Under an ε the batches come from `secret`. Without noise the site draws from the study's seed, as a
    simulated client does.
    """

    def __init__(self, review: Review, secret: bytes, recall: Callable[[str], Any], results: Path) -> None:
        self.review, self.design, self._recall, self._results = review, review.design, recall, results
        self._secret = secret if review.noised else review.design.experiment.seed
        self._nodes: dict[tuple[int, str], TrainingNode] = {}
        self.kept: dict[str, Any] = {}

    def take(self, request: SiteRequest) -> Any:
        """A step that has no `place` is taken once for a fold, or once in all."""
        for_all: _Table = {"join": self._join, "scores": self._scores, "explain": self._explain}
        for_fold: _Table = {"scaling": self._scaling, "prepare": self._prepare, "model": self._model}
        for_fold["moments"] = self._moments
        self.kept, step, place, arguments = {}, request.step, request.place, request.arguments
        if step in for_all and not place and not request.fold:
            return for_all[step](**arguments)
        fold = self._fold(request.fold)
        if step in for_fold and not place:
            return for_fold[step](fold, **arguments)
        if step in ("statistics", "target", "centring", "groups") and len(place) == 1:
            return self._sum(fold, step, place[0], **arguments)
        _require((step == "train" or step in KINDS) and len(place) == 2)
        return self._message(fold, step, place[0], **arguments)

    def _fold(self, index: int) -> Fold:
        design = self.design
        if index == len(design.folds) and self._fits_all_rows:
            return whole_fold(design)
        _require(0 <= index < len(design.folds))
        return design.folds[index]

    @property
    def _fits_all_rows(self) -> bool:
        return self.design.experiment.model.target == "glm" and learns_from_sums(self.design.experiment)

    def _stored(self, key: str) -> Any:
        _require((found := self._recall(key)) is not None)
        return found

    def _encoded(self, fold: Fold) -> EncodedFold:
        return prepared(self.design, fold, self._stored(f"preparation {fold.index}"))

    def _data(self, fold: Fold, rows: Rows) -> ClientData:
        client = self.review.client
        return ClientData(client, fold.index, self._secret, rows, rows[:0], records=fold.records(client))

    def _join(self) -> dict[str, Any]:
        """Under an ε all of it follows from the file's size."""
        review = self.review
        return {
            "rows": review.size,
            "tested": review.tested,
            "sizes": [rows for _, rows, _ in review.plans],
            "multipliers": [float(plan.multiplier) for plan, _, _ in review.plans],
            "other_classes": not review.noised and review.other_classes >= review.policy.min_cell,
        }

    def _scaling(self, fold: Fold) -> dict[str, Any]:
        design, positions = self.design, fold.positions(TRAIN)
        _require(not design.plan.enabled)
        found: dict[str, Any] = {
            "columns": summarise_columns(design.dataset, positions, self.review.policy.min_named)
        }
        if design.experiment.balance_classes and learns_from_sums(design.experiment):
            classes = design.dataset.task.model_arguments["n_classes"]
            found["classes"] = np.bincount(design.dataset.targets[positions], minlength=classes)
        return found

    def _sum(self, fold: Fold, kind: str, number: int, arrays: dict[str, Any], partly: Any = None) -> Any:
        """The site bounds the sum and sizes its noise by itself, whatever the hub asks about."""
        design, dataset, positions = self.design, self.design.dataset, fold.positions(TRAIN)
        plan, summed = design.plan, self._summed(kind)
        _require(summed and 1 <= number <= (plan.side_counts.get(kind, 0) if plan.enabled else _EXACT_SUMS))
        rows = dataset.raw_rows(positions)
        if kind == "centring":
            encoded = self._checked(fold, partly)
            [rows] = encoded.rows([positions], encoded.model)
        question = Question(kind, f"{kind} {number}", Request(fold.index, 0, arrays=arrays))
        data = replace(
            self._data(fold, rows), queries={kind: NoisedSum(summed, kind, plan, fold.sizes.mean())}
        )
        return data.answer(question) if plan.enabled else {"sum": summed.total(data, question)}

    def _summed(self, kind: str) -> Any:
        dataset, private = self.design.dataset, self.design.plan.enabled
        found: dict[str, BoundedSum | TargetSums | None] = {
            "statistics": dataset.preparation.statistics if private else None,
            "target": TargetHistogram() if private else TargetSums(dataset.task),
            "groups": GroupSizes() if self.design.plan.grouped else None,
            "centring": table_sums(len(dataset.features), dataset.task.model_arguments.get("n_classes", 0)),
        }
        return found[kind]

    def _checked(self, fold: Fold, told: dict[str, Any]) -> EncodedFold:
        encoded = prepared(self.design, fold, told)
        if self.review.noised:
            require_row_by_row(encoded)
        return encoded

    def _prepare(self, fold: Fold, told: dict[str, Any]) -> None:
        self._checked(fold, told)
        self.kept[f"preparation {fold.index}"] = told

    def _message(self, fold: Fold, step: str, server_round: int, kind: str, content: bytes) -> bytes:
        """One of a round's Flower messages, for the client that a simulation would run."""
        training = step == "train"
        _require(training == (fold.index < len(self.design.folds)))
        _require(0 <= server_round <= (self.design.experiment.rounds if training else _MOST_TOTALS))
        if (fold.index, step) not in self._nodes:
            self._nodes = {key: node for key, node in self._nodes.items() if key[0] == fold.index}
            self._nodes[fold.index, step] = self._node(fold, step)
        key, node = f"client {fold.index} {step}", self._nodes[fold.index, step]
        state = self._recall(key) or b""
        reply, self.kept[key] = answer_message(node, self.review.client, server_round, state, kind, content)
        return reply

    def _node(self, fold: Fold, step: str) -> TrainingNode:
        encoded, seed, positions = self._encoded(fold), self.design.experiment.seed, fold.positions(TRAIN)
        model: Any = encoded.new_model(seed)
        if step == "train":
            [rows], start = encoded.rows([positions], model), encoded.start(model, seed)
        else:
            assert isinstance(model, GlmModel)
            rows, start, model = (
                exact_rows(encoded, positions),
                model.zeros,
                SummingModel(KINDS[step], encoded.task),
            )
        federation = Federation(encoded, model, start, self.design.plan, seed)
        told = self._stored(f"preparation {fold.index}").get("class_weights")
        return TrainingNode(federation.client(self._data(fold, rows), None if self.review.noised else told))

    def _model(self, fold: Fold, weights: dict[str, np.ndarray]) -> None:
        self.kept[f"model {fold.index}"] = weights

    @cached_property
    def _federated(self) -> list[Trained]:
        return [
            Trained(self._encoded(fold), self._stored(f"model {fold.index}")) for fold in self.design.folds
        ]

    @cached_property
    def _alone(self) -> list[Trained]:
        """They are trained as in a simulation, and stay here."""
        design, model, found = self.design, ModelId("local_only", self.review.client), []
        workspace = Workspace(Jobs(self._results / "jobs"), LocalEngine())
        for fold in design.folds if design.experiment.alone else ():
            encoded = encode_exactly(design, fold, model, design.dataset.fit_encoder(fold.positions(TRAIN)))
            found.append(Trained(encoded, train_model(model, encoded, workspace).weights))
        return found

    def _scores(self) -> dict[str, Any]:
        review, federated = self.review, self._federated
        if review.withheld:
            self._report_to_owner(federated)
            return {"withheld": review.withheld}
        write_copy(review, self._results, federated, self._alone)
        notice(f"The models of study {review.agreement.code} are in {self._results}.")
        return scoring.score_summary(review, federated, self._alone, review.policy.min_cell)

    def _report_to_owner(self, federated: list[Trained]) -> None:
        """Whether this fails can depend on the rows, so the hub must not hear of it."""
        code = self.review.agreement.code
        try:
            write_copy(self.review, self._results, federated, [])  # It stays if the rest fails.
            notice(f"The models of study {code} are in {self._results}.")
            page = write_owners_report(self.review, self._results, federated, self._alone)
            notice(f"This site's scores stay here, in {page}.")
        except Exception as error:
            notice(f"Warning: This site's own report on study {code} could not be made: {cause_of(error)}")

    def _require_explaining(self) -> None:
        _require(self.design.experiment.explain and not self.review.withheld)

    def _moments(self, fold: Fold) -> Any:
        self._require_explaining()
        return scoring.input_moments(self.review, self._federated[fold.index])

    def _explain(self, backgrounds: list[np.ndarray]) -> dict[str, Any]:
        self._require_explaining()
        return scoring.explanation_summary(
            self.review, self._federated, self._alone, backgrounds, self.review.policy.min_cell
        )
