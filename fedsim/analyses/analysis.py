"""Analyses: what a study works out from its trained models and its clients, fold by fold."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import pandas as pd

from fedsim.clients.protocol import Clients
from fedsim.training.design import Design, Fold
from fedsim.training.encode import Encodings
from fedsim.training.train import Trainings
from fedsim.training.workspace import Workspace


@dataclass(frozen=True)
class TrainedFold:
    """One fold, with its clients and all its models."""

    fold: Fold
    clients: Clients
    encodings: Encodings
    trainings: Trainings


@dataclass
class Results:
    """What a study stores: the pieces of its `tables` by file, privacy.json, and `facts` for its summary."""

    tables: defaultdict[str, list[pd.DataFrame]] = field(default_factory=lambda: defaultdict(list))
    privacy: dict[str, Any] = field(default_factory=dict)
    documents: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Further JSON files, by name."""
    facts: dict[str, Any] = field(default_factory=lambda: {"explanations": {}})
    warnings: list[str] = field(default_factory=list)


class Analysis:
    """A computation that sees each trained fold once, and adds to the study's `results`."""

    needs_pooled_rows: ClassVar[bool] = False
    """Whether it reads the rows itself, which only a simulation can. Any other only asks the clients."""

    needs_test_rows: ClassVar[bool] = True
    """Whether a study with `folds=0` goes without it. Any other takes the final model as its one fold."""

    def __init__(self, design: Design, workspace: Workspace, results: Results) -> None:
        self.design, self.workspace, self.results = design, workspace, results

    @classmethod
    def applies(cls, design: Design) -> bool:
        """Say whether the study asks for this analysis."""
        return True

    def add_fold(self, trained: TrainedFold) -> None:
        """Analyse one trained fold."""

    def add_final(self, trained: TrainedFold) -> None:
        """Analyse the final model, after all folds: the one on all rows, or else the first fold's."""

    def finish(self) -> None:
        """Add what needs all folds."""


ANALYSES: list[type[Analysis]] = []
Listed = TypeVar("Listed", bound=type[Analysis])


def listed_analysis(analysis: Listed) -> Listed:
    """Add an analysis to those that a study runs."""
    ANALYSES.append(analysis)
    return analysis


def analyses_for(design: Design) -> list[type[Analysis]]:
    """List the analyses that a study asks for, and can run where its rows lie."""
    at_sites = design.dataset.at_sites
    return [
        analysis
        for analysis in ANALYSES
        if analysis.applies(design) and not (at_sites and analysis.needs_pooled_rows)
        if design.experiment.folds or not analysis.needs_test_rows
    ]
