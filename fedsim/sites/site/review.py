"""A study held against a site's file and policy: what it costs, and why the site would refuse it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.clients.glm_preparation import FactorSums
from fedsim.clients.query import Scope, scopes_of
from fedsim.data.dataset import Encoder
from fedsim.data.doubts import OpenQuestions
from fedsim.data.splitters import split_by_position, split_own_rows
from fedsim.data.tables.cells import Column, as_text
from fedsim.data.tables.repairs import for_site
from fedsim.errors import DataError, FedsimError
from fedsim.privacy.groups import Records
from fedsim.privacy.lifetime import Cost, study_cost
from fedsim.privacy.plan import Over, PrivacyPlan
from fedsim.settings.experiment import ResolvedExperiment
from fedsim.settings.families import family_class
from fedsim.sites.cards import Card
from fedsim.sites.description import SiteRows
from fedsim.sites.design import declared_fold, design_of, resolve_study_file
from fedsim.sites.messages import Code, Refusal
from fedsim.sites.site.ledger import Consent, Ledger
from fedsim.sites.site.policy import Policy
from fedsim.sites.site.reading import read_as_agreed
from fedsim.sites.small_groups import commonest, group_size, is_small, small_inputs
from fedsim.sites.study_file import OWNER_KEYS, StudyFile
from fedsim.stats.suppression import SMALLEST_CELL
from fedsim.training.design import Design, Fold, only_split
from fedsim.types import TEST, TRAIN
from fedsim.wording import listed


@dataclass(frozen=True)
class Review:
    """A study as one site would run it, with its cost and the policy's objections.

    `client` is the site's number in the study. Its `design` takes nothing from the hub but the study file.

    Its `size`, and how many are `tested`, count the file's records under noise, and else its usable rows.
    """

    study_file: StudyFile
    policy: Policy
    client: int
    design: Design
    notation: Mapping[str, Column]
    size: int
    tested: int
    consent: Consent

    @classmethod
    def of(
        cls,
        study_file: StudyFile,
        card: Card,
        file: Path,
        reading: Mapping[str, Any],
        policy: Policy,
        consent: Consent,
    ) -> "Review":
        """Read the site's file as the study says, split it, and plan its privacy.

        Raises `Refusal` if the study is not for this site, this release or this file.
        """
        if (name := card.name) not in study_file.sites:
            raise Refusal(Code.NOT_APPROVED, f"The study is for {listed(study_file.sites)}, not for {name}.")
        if study_file.masked and study_file.roster.get(name) != card.key:
            raise Refusal(
                Code.ROSTER,
                "The study's roster does not have this site's key, so the other sites would mask their sums "
                "with someone else. Ask the coordinator to add this site's card, and write the study again.",
            )
        resolved = resolve_study_file(study_file, workers=1)
        if not study_file.resolves_to(resolved.experiment):
            raise Refusal(
                Code.VERSION,
                "The study's `resolved` settings are not those that this fedsim makes of its `settings`. It "
                "was edited, or written by another release: install the coordinator's.",
            )
        try:
            dataset, notation = read_as_agreed(study_file, file, for_site(reading, name))
        except FedsimError as error:
            raise Refusal(Code.FILE, str(error)) from error
        experiment, client = resolved.experiment, study_file.sites.index(name)
        private = experiment.privacy.noisy
        units = dataset.size if private else group_size(dataset.unit_ids)
        if units < (least := max(policy.min_rows, experiment.folds)):
            raise Refusal(
                Code.TOO_FEW_ROWS,
                f"The file has {units} {dataset.unit_word}, and the policy's "
                f"min_rows and the study's folds ask for {least}.",
            )
        folds, size = own_folds(experiment, dataset, client), dataset.size if private else len(dataset)
        tested = sum(size - int(fold.sizes[client]) for fold in folds)
        try:
            design = design_of(resolved, replace(dataset, sites=np.full(len(dataset), client)), folds)
        except DataError as error:
            raise Refusal(Code.FILE, str(error)) from error
        if study_file.masked and not consent.roster:
            design = replace(design, plan=replace(design.plan, unconfirmed=1))
        return cls(study_file, policy, client, design, notation, size, tested, consent)

    def require_no_questions(self) -> None:
        """Raise the file's open questions. They may quote cells, so only the owner hears of them."""
        if (dataset := self.design.dataset).questions:
            opening = "The file raises {}, so the study cannot be approved yet."
            raise OpenQuestions(dataset.questions, dataset.given or {}, opening, OWNER_KEYS)

    def with_secret(self, secret: bytes) -> "Review":
        """Return the review with the split that the site trains on.

        Under noise that is drawn from the secret. Its sizes stay as they are.
        """
        if not self.noised:
            return self
        assert isinstance(self.design.dataset, SiteRows)
        folds = own_folds(self.design.experiment, self.design.dataset, self.client, secret)
        return replace(self, design=replace(self.design, folds=folds))

    @property
    def noised(self) -> bool:
        return self.design.experiment.privacy.noisy

    @property
    def trust(self) -> str:
        return self.design.experiment.privacy.trust if self.noised else "none"

    @cached_property
    def units(self) -> np.ndarray:
        return self.design.dataset.unit_ids

    @property
    def other_classes(self) -> int:
        """Count the rows, or groups, that are left out since their class is not among the study's."""
        assert isinstance(self.design.dataset, SiteRows)
        return self.design.dataset.other_classes

    @cached_property
    def plans(self) -> list[tuple[PrivacyPlan, int, int]]:
        """List for each fold the site's own privacy plan, its training records and its turns."""
        plans = []
        for fold in self.design.folds:
            rows = int(fold.sizes[self.client])
            turns = int(fold.cohorts.budgets(self.design.experiment.rounds)[self.client])
            plans.append((self.design.plan.for_client(rows, turns), rows, turns))
        return plans

    @cached_property
    def cost(self) -> Cost:
        """Compute the ε and δ of all folds together, for replacing one row, or one group's rows."""
        return study_cost(self.plans) if self.noised else Cost(math.inf, 0.0)

    def too_few_tested(self, positions: np.ndarray) -> bool:
        """Return whether a score on these rows would reveal a count under the minimum, or of zero."""
        dataset, units, least = self.design.dataset, self.units[positions], self.policy.min_cell
        if group_size(units) < least or dataset.task.name == "regression":
            return group_size(units) < least
        kinds = dataset.targets[positions].reshape(len(positions), -1)[:, -1].astype(int)  # class, or event
        usual = kinds == np.bincount(kinds).argmax()
        return min(group_size(units[usual]), group_size(units[~usual])) < least

    def shown_subgroups(self, column: str, tested: np.ndarray) -> list[int]:
        """Choose the subgroups whose scores may leave. The other rows together must be enough for one too."""
        codes = self.design.dataset.subgroups[column].codes[tested]
        by_size = np.argsort(-np.bincount(codes), kind="stable").tolist()
        shown = [code for code in by_size if not self.too_few_tested(tested[codes == code])]
        while shown and len(rest := tested[~np.isin(codes, shown)]) and self.too_few_tested(rest):
            shown.pop()
        return sorted(shown)

    @cached_property
    def withheld(self) -> str:
        """Say why no score and no explanation leaves, as a key of `WITHHELD`; empty if they do."""
        if not self.design.experiment.folds:
            return "untested"
        if self.noised:
            return "privacy"
        if not self.tested:
            return "only trained"
        if not self.policy.exact_scores:
            return "policy"
        tested = np.concatenate([fold.positions(TEST) for fold in self.design.folds])
        return "small count" if self.too_few_tested(tested) else ""

    def _small_in(self, encoder: Encoder, positions: np.ndarray) -> Iterator[str]:
        """Name each value by which an input sets a few of these rows apart, with its column."""
        dataset = self.design.dataset
        rows = dataset.take(positions)
        assert isinstance(rows, pd.DataFrame)
        x = encoder.encode(rows)
        for place in np.flatnonzero(small_inputs(x, self.units[positions], self.policy.min_cell)):
            column = dataset.features[encoder.to_columns(np.eye(1, x.shape[1], int(place)))[0].argmax()]
            for cell in rows[column][x[:, place] != commonest(x[:, place])]:
                is_gap = pd.isna(cell) or cell == ""
                yield f"the gaps in {column!r}" if is_gap else f"{as_text(cell)!r} in {column!r}"

    @cached_property
    def small_groups(self) -> list[str]:
        """Describe the small groups of rows that training would show, for the owner alone."""
        design, dataset, least = self.design, self.design.dataset, self.policy.min_cell
        if self.noised or least == 1 or not design.experiment.rounds:
            return []
        family = family_class(design.experiment.model)
        # Two sums over different rows also give away those over the rows in which they differ.
        differenced = len(scopes_of(design.experiment, dataset)) > 1 or design.experiment.table_one
        splits = (TRAIN, TEST) if differenced else (TRAIN,)
        parts = [fold.positions(split) for fold in design.folds for split in splits]
        parts = [part for part in parts if len(part)]
        encoder = dataset.fit_encoder(np.arange(len(dataset)))
        values = dict.fromkeys(words for part in parts for words in self._small_in(encoder, part))
        rare_classes = [
            repr(name)
            for label, name in enumerate(dataset.task.to_json().get("classes", ()))
            if any(is_small(self.units[part][dataset.targets[part] == label], least) for part in parts)
        ]
        risks = {
            listed(list(values), 30): bool(values),
            f"the class {listed(rare_classes, 12)}": bool(rare_classes),
            "a model with over a third as many inputs as there are rows": 3 * encoder.input_shape[0]
            > len(dataset),
            family.small_sums: bool(family.small_sums) and not design.plan.enabled,
            "the histograms behind the formula's knots and curves": bool(
                FactorSums.allowance(Scope(design.experiment, dataset))
            ),
            "the events at each time": dataset.task.name == "survival",
            "the histograms behind the scaling": design.plan.enabled,
        }
        return [words for words, holds in risks.items() if holds]

    def least_summed(self, by_site: bool) -> int:
        """Give the fewest rows behind a cell of a table that leaves.

        Leave for small groups does not hold for a site's own column where masks would else hide its cells,
        or where the published table would show cells under the policy's minimum.
        """
        least = self.policy.min_cell
        if by_site and (self.study_file.masked or least > SMALLEST_CELL):
            return least
        return 1 if self.policy.allow_small_groups or self.consent.small_groups else least

    def objections(self, ledger: Ledger) -> Iterator[Refusal]:
        """Yield a Refusal for each rule of the policy that the study breaks."""
        policy, used = self.policy, self.study_file.used_columns
        if policy.columns is not None:
            allowed = {name.casefold() for name in policy.columns}
            if barred := [repr(name) for name in used if name.casefold() not in allowed]:
                yield Refusal(Code.COLUMNS, f"The policy's columns do not include {listed(barred, 12)}.")
        if self.trust not in policy.trust:
            kind = f"privacy.trust={self.trust}" if self.noised else "no noise"
            yield Refusal(Code.TRUST, f'The study has {kind}, and the policy\'s trust lacks "{self.trust}".')
        if not (policy.allow_small_groups or self.consent.small_groups) and self.small_groups:
            yield Refusal(
                Code.SMALL_GROUPS,
                f"Sums over fewer than min_cell = {policy.min_cell} rows would leave without noise, for "
                f"{'; '.join(self.small_groups)}. Ask for a study with privacy.epsilon or without those "
                "columns, or allow it for this study alone: give `approve` --allow-small-groups.",
            )
        try:
            ledger.require_space(policy)
            if self.noised:
                ledger.require_room(self.study_file.digest, self.cost, policy)
        except Refusal as refusal:
            yield refusal


def own_folds(
    experiment: ResolvedExperiment, dataset: SiteRows, client: int, secret: bytes | None = None
) -> list[Fold]:
    """Split a site's rows, by the seed and the site.

    Under noise no value has a part in that, and the draw is the `secret`'s. A public draw of places would not
    do: in a sorted file, one patient's values can move the others to other places.
    """
    if experiment.split == "site":
        return [_whole_site(experiment, dataset, client, index) for index in range(experiment.folds)]
    parts: list[tuple[np.ndarray, dict[Over, Records]]] = []
    if (split := only_split(experiment)) is not None:
        records = (
            _records_by_part(dataset, np.full(dataset.size, split == TRAIN))
            if experiment.privacy.noisy
            else {}
        )
        parts = [(np.full(len(dataset), split, np.int8), records)]
    elif experiment.privacy.noisy:
        for of_records in split_by_position(dataset.size, experiment.folds, secret or experiment.seed):
            parts.append((of_records[dataset.records], _records_by_part(dataset, of_records == TRAIN)))
    else:
        parts = [
            (splits, {}) for splits in split_own_rows(dataset, client, experiment.folds, experiment.seed)
        ]
    folds: list[Fold] = []
    for index, (splits, records) in enumerate(parts):
        size = records[Over.TRAINING].count if records else int(np.sum(splits == TRAIN))
        # The site's noise needs no other site's size, so none that a hub could make up has a part in it.
        fold = declared_fold(experiment, index, [size] * experiment.clients)
        folds.append(replace(fold, splits=splits, owners=np.full(len(splits), client), own_records=records))
    return folds


def _whole_site(experiment: ResolvedExperiment, dataset: SiteRows, client: int, index: int) -> Fold:
    """Make a fold in which all of a site's rows train, or all are tested."""
    noisy = experiment.privacy.noisy
    fold = declared_fold(experiment, index, [dataset.size if noisy else len(dataset)] * experiment.clients)
    trains = client not in fold.cohorts.held_out
    return replace(
        fold,
        splits=np.full(len(dataset), TRAIN if trains else TEST, np.int8),
        owners=np.full(len(dataset), client),
        own_records=_records_by_part(dataset, np.full(dataset.size, trains)) if noisy else {},
    )


def _records_by_part(dataset: SiteRows, trains: np.ndarray) -> dict[Over, Records]:
    """Number the file's records within the training part, within the test part, and within both."""
    parts = {Over.TRAINING: trains, Over.TEST: ~trains, Over.ALL: np.ones_like(trains)}
    return {
        over: Records((np.cumsum(held) - 1)[dataset.records[held[dataset.records]]], int(held.sum()))
        for over, held in parts.items()
    }
