"""The trainings behind a model's start weights, and the ε of all stages together."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedsim.privacy.statement import epsilon_text
from fedsim.wording import counted

_BY_RELATION = ("epsilon_replace_one", "epsilon_zero_out")


@dataclass(frozen=True)
class Guarantee:
    """What one training's noise protects, in words that are equal where two guarantees can be added up."""

    protects: str
    epsilon_replace_one: float
    epsilon_zero_out: float
    delta: float
    is_seeded: bool
    scales_exactly: bool

    @classmethod
    def of(cls, record: Mapping[str, Any], settings: Mapping[str, Any]) -> "Guarantee | None":
        """Read it from a run's privacy.json and settings. None if the run has no noise."""
        if not math.isfinite(spent := float(record["epsilon_spent"] or math.inf)):
            return None
        protects = f"a {record.get('record', 'row')}"
        if record["unit"] == "client":  # Another partition makes other clients.
            partition = settings["partition"]
            drawn = (
                ""
                if partition["name"] == "natural"
                else f" {partition['arguments']}, seed {settings['seed']}"
            )
            protects = (
                f"one of {settings['clients']} clients ({partition['name']}{drawn}; {record['neighbouring']})"
            )
        stated = {_key_of(record): spent, **record}
        return cls(
            protects,
            float(stated.get("epsilon_replace_one", math.inf)),
            float(stated.get("epsilon_zero_out", math.inf)),
            record["delta"],
            record.get("noise_source", "seed") == "seed",
            settings["privacy"]["preprocessing"] != "private",
        )

    def shortfall(self, later: "Guarantee") -> str:
        """Say why a `later` stage on the same rows could not count on this one. Empty if it can."""
        if self.is_seeded and not later.is_seeded:
            return "with noise from the seed, which anyone can take out"
        if self.scales_exactly and not later.scales_exactly:
            return "scaled without noise (privacy.preprocessing=exact)"
        if self.protects != later.protects:
            return f"with an ε for {self.protects}, where this study's is for {later.protects}"
        return ""


@dataclass(frozen=True)
class Stage:
    """One training, as a file of weights records it. That may be released, so this tells nothing of a row.

    `run` is the folder's name, and `fold` is None for a model of all rows. `data` and `rows` are digests of
    the data and of which rows trained. Under secret noise they are `keyed` by the user's secret.
    """

    run: str
    fold: int | None
    model: str
    client: int | None = None
    guarantee: Guarantee | None = None
    data: str = ""
    rows: str = ""
    keyed: bool = False


@dataclass(frozen=True)
class StartHistory:
    """All `stages` behind a study's start weights, and those that are `charged` to the same rows' ε.

    `own_rows` counts the rows on which an equation is scored though it was fitted to them.
    """

    stages: tuple[Stage, ...] = ()
    charged: tuple[Stage, ...] = ()
    own_rows: int = 0


def _key_of(record: Mapping[str, Any]) -> str:
    """Name the ε of the neighbours that a privacy.json states its guarantee for."""
    return "epsilon_replace_one" if record["neighbouring"] == "replace-one" else "epsilon_zero_out"


def with_earlier_stages(record: dict[str, Any], charged: Sequence[Stage]) -> dict[str, Any]:
    """Add the earlier stages' ε and δ to privacy.json. Their sums hold for any mechanisms."""
    guarantees = [stage.guarantee for stage in charged if stage.guarantee]
    if not guarantees:
        return record
    earlier = {
        key: sum(getattr(guarantee, key) for guarantee in guarantees) for key in (*_BY_RELATION, "delta")
    }
    before = earlier[_key_of(record)]
    total = {key: record[key] + earlier[key] for key in earlier} | {
        "epsilon_spent": record["epsilon_spent"] + before
    }
    sentence = (
        f"The start weights come from {counted(len(guarantees), 'earlier stage')} of private training, with "
        f"ε = {epsilon_text(before)}. All stages together spent ε = {epsilon_text(total['epsilon_spent'])}, "
        f"with δ = {total['delta']:g}, and that is this model's guarantee. The figures below are of this "
        "stage alone."
    )
    group = record["group"] and record["group"] | {"epsilon": total["epsilon_spent"], "delta": total["delta"]}
    return (record | total) | {
        "epsilon_this_stage": record["epsilon_spent"],
        "earlier_stages": [stage.run for stage in charged],
        "group": group,
        "statement": [sentence, *record["statement"]],
    }


def epsilon_of_stage(record: Mapping[str, Any]) -> float:
    """Give the ε that a run spent itself, without that of its start weights."""
    return float(record.get("epsilon_this_stage", record["epsilon_spent"]))
