"""privacy.json: who is protected from whom, what was spent, and what is not covered."""

import math
from collections.abc import Sequence
from decimal import ROUND_CEILING, Context
from typing import Any

from fedsim.privacy.plan import Over, PrivacyPlan
from fedsim.wording import counted

SEEDED = (
    "This run protects nothing: its noise comes from the seed, so anyone can draw it again and take it out. "
    "It shows what privacy would cost. For a model that may be released, give privacy.noise_source=secret."
)
NO_PRIVACY = "This run has no differential privacy."
NOTHING_COVERED = "Everything: no noise was added."
_EMPTY_WITHOUT_PRIVACY = (
    *("unit", "trust", "neighbouring", "delta", "epsilon_requested", "epsilon_spent"),
    *("epsilon_replace_one", "epsilon_zero_out", "epsilon_test_rows"),
    *("noise_multiplier", "clip", "accounting", "group", "record", "noise_source"),
)
_UNCOVERED_IN_SIMULATION = (
    "ε speaks of one federated model (MF). The other folds, seeds and runs of a sweep each spend their own "
    "budget, so they must not be released together.",
    "The central model (MC) and the clients' own models (alone) are never private.",
    "Test scores, predictions, learning curves, SHAP values and the other stored tables are computed "
    "without noise, except those that are named private or noised.",
    "The split into folds and the partition are taken as public, although they depend on the labels.",
    "Choosing settings by looking at results (tuning) is outside ε.",
    "A simulation draws its noise in floating point, which ε takes as exact.",
)
_MASKED = (
    "The clients' sums in training go through secure aggregation, so the server sees only their exact total. "
    "Scaling, the local-only models, scores and explanations do not go through it."
)


def privacy_record(
    plan: PrivacyPlan, ledger: Sequence[dict[str, Any]], largest_group: int | None, uncovered: Sequence[str]
) -> dict[str, Any]:
    """Make the content of privacy.json.

    `ledger` has an entry for each fold and client, with its records as `rows`, its `budget` and its charged
    `turns`. No real site tells its `largest_group`.
    """
    settings = plan.settings
    if not plan.enabled:
        statement = [NO_PRIVACY]
        if settings.trust == "secagg":
            statement.append(_MASKED)
        return {
            "mechanism": "none",
            **dict.fromkeys(_EMPTY_WITHOUT_PRIVACY),
            "statement": statement,
            "not_covered": [NOTHING_COVERED],
            "ledger": [],
        }
    clients = [
        (plan.for_client(entry["rows"], entry["budget"]), entry["rows"], entry["turns"]) for entry in ledger
    ]
    entries = [
        {**entry, "epsilon": client_plan.epsilon(rows, turns), "noise_multiplier": client_plan.multiplier}
        for entry, (client_plan, rows, turns) in zip(ledger, clients, strict=True)
    ]
    spent = max(entry["epsilon"] for entry in entries)
    by_relation = {
        key: max(client_plan.epsilon(rows, turns, replaced=replaced) for client_plan, rows, turns in clients)
        for key, replaced in (("epsilon_replace_one", True), ("epsilon_zero_out", False))
    }
    of_test_rows = max(client_plan.epsilons(rows, turns)[Over.TEST] for client_plan, rows, turns in clients)
    group, trains = None, any(entry["budget"] for entry in ledger)
    if plan.grouped:
        group = {"rows": largest_group, "epsilon": spent, "delta": settings.delta}
    return {
        "mechanism": settings.mechanism,
        "unit": settings.unit,
        "record": "group" if plan.grouped else "row",
        "noise_source": settings.noise_source,
        "trust": settings.trust,
        "neighbouring": plan.neighbouring,
        "delta": settings.delta,
        "epsilon_requested": settings.epsilon,
        "epsilon_spent": spent,
        **by_relation,
        "epsilon_test_rows": of_test_rows if _sums_over_test_rows(plan) else None,
        "noise_multiplier": plan.multiplier,
        "clip": settings.clip if plan.multiplier else math.inf,
        "accounting": settings.accounting,
        "colluding": settings.colluding,
        "client_sampling_rate": plan.client_rate,
        "side_releases": {
            kind: {"count": plan.side_counts[kind], "noise_multiplier": multiplier}
            | {"rows": plan.side[kind].over.value}
            for kind, multiplier in plan.side_multipliers.items()
        },
        "training_sums": {
            kind: {"count": budget.count, "share": budget.share}
            for kind, budget in plan.training_sums.items()
        },
        "group": group,
        "statement": [*_statement(plan, spent, trains), *_other_epsilons(plan, by_relation)],
        "not_covered": [*uncovered, *_uncovered_by_plan(plan)],
        "ledger": entries,
    }


def _sums_over_test_rows(plan: PrivacyPlan) -> list[str]:
    """List the kinds of noised sum that hold test rows."""
    return [kind for kind in plan.side_multipliers if plan.side[kind].over != Over.TRAINING]


def _statement(plan: PrivacyPlan, spent: float, trains: bool) -> list[str]:
    """State the guarantee in sentences: who is protected, from whom, and by how much noise."""
    settings = plan.settings
    if not plan.multiplier:
        return [
            "At ε = inf the private protocol runs with no clipping and no noise. It protects nobody: it is "
            "the reference against which the cost of privacy is measured."
        ]
    if plan.grouped:
        other = "any others" if plan.replace_one else "none"
        who = f"Each group, such as a patient, is protected with all its rows: replacing them with {other}"
    elif plan.by_record:
        other = "any other" if plan.replace_one else "a blank one, which adds nothing to any sum,"
        rows = "row" if _sums_over_test_rows(plan) else "training row"
        who = f"Each {rows} is protected: replacing one row with {other}"
    elif plan.replace_one:
        who = "Each client's whole data set is protected: replacing it with any other"
    else:
        who = "Each client's whole data set is protected: adding or removing one client's updates"
    helped = f", even with the help of {settings.colluding} of the clients" if settings.colluding else ""
    whom = {
        "local": "This holds against the server, the other clients and anyone who sees the model, since each "
        "client adds the noise before it sends anything.",
        "central": "This holds against the other clients and anyone who sees the global model of any round, "
        "but not against the server, which sees what clients send before it adds the noise.",
        "secagg": "This holds against anyone who sees the global model of any round, against any one client, "
        f"which knows its own share of the noise, and against a server that follows the protocol{helped}. "
        "The server sees only a masked message from each client, and their noised sum; a round needs "
        f"{plan.least_replies} replies.",
    }[settings.trust]
    if plan.at_sites:
        whom = against_whom_at_sites(plan)
    asked = "" if settings.epsilon is None else f", of the {settings.epsilon:g} asked for"
    clip = (
        f"a bound that follows the norms' {settings.quantile:g} quantile"
        if plan.adaptive
        else f"{plan.clip:g}"
    )
    least = min(plan.client_multipliers.values(), default=plan.multiplier)
    noise = " to ".join(dict.fromkeys(f"{multiplier:.4g}" for multiplier in (least, plan.multiplier)))
    sentences = [
        f"{who} changes what is released only within ε = {epsilon_text(spent)} and δ = {settings.delta:g}.",
        whom,
        f"The client that spent most spent ε = {epsilon_text(spent)} over all rounds{asked}. "
        f"{settings.mechanism.title()} noise was {noise} times the sensitivity, with "
        f"L{plan.whole.order} clipping to {clip}.",
    ]
    if plan.training_sums or not trains:
        sentences[-1] = f"The client that spent most spent ε = {epsilon_text(spent)}{asked}."
    if plan.training_sums:
        shares = "; ".join(f"{budget.words} ({budget.share:.0%})" for budget in plan.training_sums.values())
        sentences.append(
            f"The model comes from sums in which each row is weighed so that its effect is bounded. Together "
            f"they have Gaussian noise of {noise} times the sensitivity, and share that budget so: {shares}."
        )
    if settings.noise_source == "seed":
        sentences.insert(0, f"{SEEDED} What follows would then hold.")
    if plan.grouped and (plan.training_sums or not trains):
        sentences.append(
            "A sum takes one row of each group, drawn anew each time, so every group counts alike."
        )
    elif plan.grouped:
        sentences.append(
            "A sum takes at most one row of each group, drawn anew for each turn. In the private model a "
            "group counts by its rows only up to a cap, so frequent visitors count for less than in the "
            "scores."
        )
    if plan.adaptive:
        sentences.append(
            f"That ε includes each round's noised count of norms within the bound, for which the noise in "
            f"training is {plan.count_cost - 1:.0%} larger."
        )
    if plan.client_multipliers:
        sentences.append("Each client adds just the noise that its own batches and turns need.")
    sentences += [f"That ε includes, with noise, {plan.side[kind].words}." for kind in plan.side_multipliers]
    if _sums_over_test_rows(plan):
        sentences.append(
            "In a fold a record either trains or is tested, so the training rows and the test rows each have "
            "the whole ε. A sum over all rows is charged to both."
        )
    if plan.client_rate < 1:
        sentences.append(
            f"Each client joins a round with chance {plan.client_rate:g}, and ε relies on those draws "
            "staying secret."
        )
    return sentences


def against_whom_at_sites(plan: PrivacyPlan) -> str:
    """Say against whom the ε of a study at real sites holds."""
    anyone = "against the hub, the other sites and anyone who sees the model, whatever they do"
    if plan.settings.trust != "secagg":
        return f"This holds {anyone}, since each site adds the whole noise before it sends anything."
    shared = (
        "The sites add the noise in shares, under masks that cancel only in their total. This holds against "
        "the hub and anyone who sees the model, whatever they do, with the help of at most "
        f"{counted(plan.known_shares, 'other site')}. It counts on the roster that the owners confirmed."
    )
    if not plan.unconfirmed:
        return shared
    return f"{shared} A site that has not confirmed the roster adds the whole noise, which holds {anyone}."


def _other_epsilons(plan: PrivacyPlan, by_relation: dict[str, float]) -> list[str]:
    """State the ε that the same noise gives under the other definition of neighbours."""
    if not plan.multiplier:
        return []
    unit = "client's data"
    if plan.by_record:
        unit = "group" if plan.grouped else "row"
    if plan.replace_one:
        return [
            f"Most papers state ε for removing or zeroing one {unit}, and by that definition the same noise "
            f"gives ε = {epsilon_text(by_relation['epsilon_zero_out'])}."
        ]
    return [
        f"For replacing one {unit} with any other, the same noise gives "
        f"ε = {epsilon_text(by_relation['epsilon_replace_one'])}."
    ]


def _uncovered_by_plan(plan: PrivacyPlan) -> list[str]:
    """List what the privacy protocol itself takes as public, or does not cover."""
    sentences = []
    if plan.by_record:
        records = "groups" if plan.grouped else "rows"
        sentences.append(
            f"How many {records} each client has, and which clients take part in a round, are public."
        )
        if not plan.grouped and plan.multiplier:
            sentences.append(
                "ε is for one row. A person with several rows is protected less, unless dataset.group_column "
                "names them."
            )
    else:
        sentences.append(
            "The list of clients, any fixed order of their turns and the total number of rows are taken as "
            "public."
        )
    if plan.at_sites:
        if plan.settings.trust == "secagg":
            sentences.append(
                f"{plan.known_shares + 1} or more sites that reveal their shares of the noise, or leave them "
                "out, weaken the ε of a site that adds only a share (privacy.colluding)."
            )
        return sentences
    if plan.settings.trust == "secagg":
        sentences += [
            "SecAgg+ rounds each message to integers, and cuts it off far out in the noise's tail. The ε "
            "does not account for this quantisation.",
            f"{plan.known_shares + 1} or more clients that pool their shares of the noise can subtract them "
            "(privacy.colluding). A server that departs from the protocol is not covered, and Flower draws "
            "its masks from 32-bit seeds.",
        ]
    return [*sentences, *_UNCOVERED_IN_SIMULATION]


def epsilon_text(epsilon: float, rounding: str = ROUND_CEILING) -> str:
    """Format ε to four digits, rounded the safe way so that it is still a bound."""
    rounded = Context(4, rounding).create_decimal(f"{epsilon:.12g}")
    return "∞" if epsilon == math.inf else f"{float(rounded):g}"
