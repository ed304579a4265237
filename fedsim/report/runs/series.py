"""Sets of groups that differ in one thing, such as ε, the strategy or the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedsim.report.runs.groups import BUDGET, MECHANISMS, Group, labels, phrase, settings_key, varying
from fedsim.report.words import joined

Named = list[tuple[str, Group]]
_OF_MODEL = ("model", "explain.method", "explain.samples")
_OF_TRAINING = ("optimizer", "rounds", "local_epochs", "central_epochs", "patience", "explain")
_PRIVACY_OVERRIDES = ("patience", "stop_on", "local_epochs", "optimizer.batch_size")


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


@dataclass(frozen=True)
class Contrast:
    """A group and its baseline, which differ in one key's option.

    `option` is the group's as it is typed, such as "nonuni", and the names are for a reader.
    """

    group: Group
    baseline: Group
    option: str
    name: str
    baseline_name: str


def contrasts(groups: Sequence[Group], key: str) -> list[Contrast]:
    """Set each option of a key against the first, among groups that are otherwise alike.

    The first is Uni, or Gaussian. Of one partition at several values, it is the most even: the largest.
    """
    pairs, names = [], option_names(groups, key)
    for _, matched in matched_sets(groups, [key]):
        first = matched[0].settings[key]
        baseline = [group for group in matched if group.settings[key] == first][-1]
        for group in matched:
            if names[group] != names[baseline]:
                option = joined(group.settings[key], _arguments(group, groups, key))
                pairs.append(Contrast(group, baseline, option, names[group], names[baseline]))
    return pairs


def option_names(groups: Sequence[Group], key: str) -> dict[Group, str]:
    """Name each group's option of a key, with the arguments that tell it from others of that name."""
    return {group: joined(phrase(key, group.settings), _arguments(group, groups, key)) for group in groups}


def _arguments(group: Group, groups: Sequence[Group], key: str) -> str:
    """Word the arguments of a group's option that vary among the groups with that option."""
    same = [other.settings for other in groups if other.settings[key] == group.settings[key]]
    return joined(*(phrase(name, group.settings) for name in varying(same) if _under(name, [key])))


def grid_series(groups: Sequence[Group]) -> list[EpsilonSeries]:
    """Find the rows of a grid: series over ε that differ by data set, partition or mechanism.

    Any other report has none.
    """
    all_series = epsilon_series([group for group in groups if not group.at_sites])
    firsts = [series.groups[0] for series in all_series]
    crossed = len(apart_by(firsts, ["dataset", "partition", "privacy.mechanism"])) > 1
    over_epsilon = any(series.reference or len(series.groups) > 1 for series in all_series)
    return all_series if crossed and over_epsilon else []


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
        """Find the sets of groups that differ only in the keys `over`, and in their model."""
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


def differences(first: Group, second: Group) -> list[str]:
    """The keys at which two groups differ. Privacy's settings count only where both have them."""
    shared = first.settings.keys() & second.settings.keys()
    keys = varying([first.settings, second.settings])
    return [key for key in keys if key in shared or not key.startswith("privacy.")]


def alike(first: Group, second: Group, but: Sequence[str]) -> bool:
    """Whether the user set two groups up the same way, apart from the keys in `but` and those below them."""
    chosen = first.chosen | second.chosen
    return all(key not in chosen or _under(key, but) for key in differences(first, second))


def _under(key: str, parents: Sequence[str]) -> bool:
    """Whether a dotted key is one of `parents`, or lies below one."""
    return any(key == parent or key.startswith(f"{parent}.") for parent in parents)


def matched_sets(groups: Sequence[Group], over: Sequence[str]) -> list[tuple[str, list[Group]]]:
    """Labelled sets of groups that are alike but for the keys in `over`: each can be one curve or table.

    The label is empty when there is only one set.
    """
    sets: list[list[Group]] = []
    for group in groups:
        home = next(
            (matched for matched in sets if all(alike(group, other, over) for other in matched)), None
        )
        if home is None:
            sets.append([group])
        else:
            home.append(group)
    hidden = {key for group in groups for key in group.settings if _under(key, over)}
    return list(zip(labels([matched[0] for matched in sets], hidden), sets, strict=True))


def apart_by(groups: Sequence[Group], keys: Sequence[str]) -> list[tuple[str, list[Group]]]:
    """Split groups into labelled sets that share the values of these keys and those below them."""
    sets: dict[str, list[Group]] = {}
    for group in groups:
        shared = {key: value for key, value in group.settings.items() if _under(key, keys)}
        sets.setdefault(settings_key(shared), []).append(group)
    hidden = {key for group in groups for key in group.settings if not _under(key, keys)}
    return list(zip(labels([same[0] for same in sets.values()], hidden), sets.values(), strict=True))


def by_data(groups: Sequence[Group]) -> list[tuple[str, list[Group]]]:
    """Split groups into labelled sets by their data."""
    return apart_by(groups, ["dataset"])


def reference_for(group: Group, groups: Sequence[Group]) -> Group | None:
    """The nearest group without noise that a noisy one can stand beside: ε = inf, or else no privacy."""
    free = ["privacy", *_PRIVACY_OVERRIDES]
    candidates = [
        other
        for other in groups
        if not other.noisy and alike(group, other, free if other.mechanism == "none" else ["privacy"])
    ]
    candidates.sort(key=lambda other: (other.mechanism == "none", len(differences(group, other))))
    return next(iter(candidates), None)
