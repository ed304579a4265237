"""Settings that differ in one thing: ε, the strategy, or the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedsim.report.runs.groups import BUDGET, MECHANISMS, Group, labels, varying
from fedsim.report.runs.matching import apart_by, matched_sets, reference_for
from fedsim.report.words import joined

Named = list[tuple[str, Group]]
_OF_MODEL = ("model", "explain.method", "explain.samples")
_OF_TRAINING = ("optimizer", "rounds", "local_epochs", "central_epochs", "patience", "explain")


@dataclass(frozen=True)
class EpsilonSeries:
    """Noisy groups that differ only in ε, which ascends, and the nearest group without noise."""

    label: str
    groups: list[Group]
    reference: Group | None


@dataclass(frozen=True)
class Panel:
    """The series of one data set and partition, and the groups without noise beside them."""

    label: str
    series: list[EpsilonSeries]
    plain: list[Group]

    @property
    def groups(self) -> list[Group]:
        return [*self.plain, *(group for series in self.series for group in series.groups)]


def epsilon_series(groups: Sequence[Group]) -> list[EpsilonSeries]:
    """Find the sets of noisy groups that differ only in ε."""
    all_series = []
    for label, matched in matched_sets([group for group in groups if group.noisy], BUDGET[1:]):
        matched.sort(key=lambda group: group.epsilon)
        all_series.append(EpsilonSeries(label, matched, reference_for(matched[-1], groups)))
    return all_series


def find_panels(groups: Sequence[Group]) -> list[Panel]:
    """Arrange the series over ε by data set and partition, keeping those with something to compare."""
    panels = []
    for label, same in apart_by(groups, ["dataset", "partition"]):
        several = len({group.mechanism for group in same if group.noisy}) > 1
        compared = [
            series
            if several
            else replace(series, label=joined(MECHANISMS[series.groups[0].mechanism], series.label))
            for series in epsilon_series(same)
            if series.reference or len(series.groups) > 1 or several
        ]
        if compared:
            panels.append(Panel(label, compared, [group for group in same if not group.noisy]))
    return panels


def strategy_sets(groups: Sequence[Group]) -> list[tuple[str, Named]]:
    """Labelled sets of groups that differ only by strategy. FedAvg, where it ran, comes first in each."""
    sets = []
    for label, matched in matched_sets(groups, ["strategy"]):
        if len(matched) > 1:
            matched.sort(key=lambda group: group.settings["strategy"] != "FedAvg")
            names = [
                name if name.startswith(strategy := group.settings["strategy"]) else f"{strategy}, {name}"
                for name, group in zip(labels(matched), matched, strict=True)
            ]
            sets.append((label, list(zip(names, matched, strict=True))))
    return sets


def model_sets(groups: Sequence[Group]) -> list[tuple[str, Named]]:
    """Labelled sets of groups that differ only by model; failing that, also by how each model trains."""

    def sets(over: Sequence[str]) -> list[tuple[str, Named]]:
        return [
            (label, list(zip(_model_names(matched), matched, strict=True)))
            for label, matched in matched_sets(groups, over)
            if any(key.partition(".")[0] == "model" for key in varying([group.settings for group in matched]))
        ]

    return sets(_OF_MODEL) or sets([*_OF_MODEL, *_OF_TRAINING])


def _model_names(groups: Sequence[Group]) -> list[str]:
    """Name groups by their models, adding other settings where that is not enough."""
    models = [str(group.settings["model"]) for group in groups]
    if len(set(models)) == len(models):
        return models
    return [joined(model, rest) for model, rest in zip(models, labels(groups, ["model"]), strict=True)]
