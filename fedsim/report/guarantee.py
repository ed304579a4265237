"""The privacy guarantee in a few sentences, for the top of a report and for the terminal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedsim.privacy.statement import SEEDED, epsilon_text
from fedsim.report.runs.groups import Group, spent_by
from fedsim.results import Run
from fedsim.wording import listed

_PROTECTED = {
    "row": "any one row",
    "group": "any one group, such as a patient with all their rows",
    "client": "any one client's rows",
}
_OBSERVERS = {
    "local": "even the server",
    "central": "anyone who sees the model (but not the server)",
    "secagg": "any one client, the server or anyone who sees the model",
}
_ALL_SEEDED = (
    "These runs' noise protects nothing: it comes from the seed, so anyone can draw it again and take it "
    "out. They show what privacy would cost. For a model that may be released, give "
    "privacy.noise_source=secret."
)
WEAK_ABOVE = 10  # There one row may already change the odds of an outcome 22,000-fold.


def _span(epsilons: Iterable[float]) -> str:
    """Word the range of some values of ε."""
    ordered = sorted(map(float, epsilons))
    return " to ".join(dict.fromkeys(map(epsilon_text, (ordered[0], ordered[-1]))))


def _protected(privacy: Mapping[str, Any]) -> str:
    """Name what a guarantee protects: a row, a group or a client."""
    return _PROTECTED["client" if privacy["unit"] == "client" else privacy.get("record", "row")]


def noise_source(run: Run) -> str:
    """Whether a run's noise came from a "secret" or the "seed"."""
    # Before there was a choice, a simulation's noise was seeded, and that of real sites was not.
    return str(run.privacy.get("noise_source", "secret" if "sites" in run.summary else "seed"))


def is_seeded(group: Group) -> bool:
    """Whether a noisy setting's noise comes from its seed, and so protects nothing."""
    return noise_source(group.runs[0]) == "seed"


def guarantee(noisy: Sequence[Group]) -> str:
    """State the guarantee of these settings. Of each, the seed that spent most speaks."""
    records = [max(group.runs, key=spent_by).privacy for group in noisy]
    seeded = [group for group in noisy if is_seeded(group)]
    spent = [float(record["epsilon_spent"]) for record in records]
    opening = "Noise in the scores" if all(group.is_frozen for group in noisy) else "Noise in training"
    opening = "Secret noise of this size would limit" if len(seeded) == len(noisy) else f"{opening} limits"
    sentences = [_limit(records, opening)]
    if len(seeded) == len(noisy):
        sentences.insert(0, SEEDED if len(noisy) == 1 else _ALL_SEEDED)
    elif seeded:
        names = listed([f"“{group.label}”" for group in seeded])
        sentences.insert(0, f"The noise of {names} comes from the seed, and protects nothing.")
    # In a run that has no `record`, the noise was sized for a row even where rows were grouped.
    by_row = [run.privacy for group in noisy for run in group.runs if "record" not in run.privacy]
    if largest := [record["group"] for record in by_row if record.get("group")]:
        rows = max(group["rows"] for group in largest)
        worst = max(float(group["epsilon"]) for group in largest)
        sentences.append(
            f"For all the rows of one person (a group has up to {rows:,}), ε is at most "
            f"{epsilon_text(worst)}."
        )
        spent.append(worst)
    if all(group.at_sites for group in noisy) and not by_row:
        sentences.append("It covers all that the sites sent of their rows.")
    elif all(group.is_frozen for group in noisy):
        sentences.append("The guarantee covers the scores within ε, and not the exact ones.")
    elif not any(group.folds for group in noisy):
        sentences.append("The guarantee covers the federated model, and no exact figure beside it.")
    else:
        sentences.append("The guarantee covers one federated model, not the exact scores and explanations.")
    if max(spent) > WEAK_ABOVE:
        sentences.append(f"Above ε = {WEAK_ABOVE} it promises little.")
    return " ".join(sentences)


def _limit(records: Sequence[Mapping[str, Any]], opening: str) -> str:
    """Say who can learn how much about whom."""
    spent = _span(record["epsilon_spent"] for record in records)
    kinds = {
        (_protected(record), record["trust"], record["delta"], record["neighbouring"]) for record in records
    }
    if len(kinds) > 1:
        return f"The private models spent ε = {spent}, under guarantees of different kinds."
    ((protected, trust, delta, neighbouring),) = kinds
    observer = _OBSERVERS[trust]
    # An earlier run's shares of noise were not sized against a client, unless some were said to collude.
    if trust == "secagg" and not all(
        "epsilon_zero_out" in record or record["colluding"] for record in records
    ):
        observer = "the server or an outsider who sees the model (a client can learn more)"
    text = f"{opening} what {observer} can learn about {protected}: ε = {spent} was spent, with δ = {delta:g}"
    key, name = ("epsilon_replace_one", "the stricter replace-one")
    if neighbouring == "replace-one":
        key, name = ("epsilon_zero_out", "most papers' zero-out")
    if all(key in record for record in records):
        return f"{text} ({_span(record[key] for record in records)} by {name} definition)."
    return f"{text}."
