"""The queries that only a real site answers: to join a study, to keep its models, and to score them."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fedsim.clients.query import Query, Scope, Takes, When, listed_query
from fedsim.types import ArrayDict


class Site(Protocol):
    """What a real site does for these queries, in the fold of the request."""

    def sizes(self) -> dict[str, Any]: ...

    def keep_encoding(self, encoding: dict[str, Any]) -> None: ...

    def keep_model(self, weights: ArrayDict) -> None: ...

    def scores(self) -> dict[str, Any]: ...

    def input_moments(self) -> ArrayDict: ...

    def explanations(self, backgrounds: list[np.ndarray]) -> dict[str, Any]: ...


class SiteQuery(Query):
    """A query for a real site. It is asked once in each fold, or with `once` only in the first."""

    takes, once = Takes.SITE, False

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        return 1 if scope.dataset.at_sites and (scope.fold == 0 or not cls.once) else 0


@listed_query
@dataclass(frozen=True)
class Join(SiteQuery):
    """Tell the site's sizes. Under an ε all of them follow from the size of its file."""

    name, when, public, once = "join", When.JOINING, True, True

    def run(self, site: Site, draws: np.random.Generator) -> dict[str, Any]:
        return site.sizes()

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        if not scope.noised:
            return (
                "the numbers of usable rows, training rows and test rows, and whether several have a class "
                "that no site names"
            )
        return (
            f"the file's number of {scope.dataset.unit_word}, with or without "
            "an outcome, and what follows from it: how many of them train, and the size of the noise"
        )


@listed_query
@dataclass(frozen=True)
class KeepEncoding(SiteQuery):
    """Keep the `encoding` by which the fold trains. Nothing is answered."""

    encoding: dict[str, Any]

    name, public = "prepare", True

    def run(self, site: Site, draws: np.random.Generator) -> None:
        site.keep_encoding(self.encoding)


@listed_query
@dataclass(frozen=True)
class KeepModel(SiteQuery):
    """Keep the fold's trained `weights`. Nothing is answered."""

    weights: ArrayDict

    name, when, public = "model", When.ANALYSING, True

    def run(self, site: Site, draws: np.random.Generator) -> None:
        site.keep_model(self.weights)


@listed_query
@dataclass(frozen=True)
class Scores(SiteQuery):
    """Score all folds' models on the test rows. Under an ε the answer says only that the scores stay."""

    name, when, public, once = "scores", When.SCORING, True, True

    def run(self, site: Site, draws: np.random.Generator) -> dict[str, Any]:
        return site.scores()

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        if scope.noised:
            return ""
        return (
            "the scores of the federated model and of the site's own, with their variances, and the numbers "
            "of test rows by outcome and by fixed bins of predicted risk"
        )


class _Explaining(SiteQuery):
    when = When.SCORING

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        explains = scope.experiment.explain and not (scope.noised or scope.on_all_rows)
        return super().allowance(scope) if explains else 0


@listed_query
@dataclass(frozen=True)
class InputMoments(_Explaining):
    """Give the moments of the test rows' inputs, from which the hub draws a shared background."""

    name = "moments"

    def run(self, site: Site, draws: np.random.Generator) -> ArrayDict:
        return site.input_moments()

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "the mean and variance of each input"


@listed_query
@dataclass(frozen=True)
class Explanations(_Explaining):
    """Summarise the SHAP values of all folds' models, each against its fold's shared background."""

    backgrounds: list[np.ndarray]

    name, once = "explain", True

    def run(self, site: Site, draws: np.random.Generator) -> dict[str, Any]:
        return site.explanations(self.backgrounds)

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "the mean size of each column's SHAP values, and mean distances between explanations"
