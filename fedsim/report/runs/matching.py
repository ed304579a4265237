"""Sets of groups that differ only in given keys, and the reference without noise of a noisy group."""

from collections.abc import Sequence

from fedsim.report.runs.groups import Group, labels, settings_key, varying

_PRIVACY_OVERRIDES = ("patience", "stop_on", "local_epochs", "optimizer.batch_size")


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
