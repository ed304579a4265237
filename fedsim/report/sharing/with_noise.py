"""The copy of a run with noise: its settings, its public layout, and what follows from one private model.

Nothing here may depend on a row, except through that model and its noised releases. That holds for what is
left unsaid too: the number of warnings, or the list of the original's tables, would tell of the rows.
"""

from collections.abc import Iterator
from typing import Any

from fedsim.privacy.statement import epsilon_text
from fedsim.report.guarantee import WEAK_ABOVE, noise_source
from fedsim.report.render.blocks import Section, Text
from fedsim.report.sharing.coefficients import add_private_fit
from fedsim.report.sharing.contents import Contents, common_summary, is_grouped_at_sites, only_columns, pick
from fedsim.report.sharing.counts import FEWEST, Patients
from fedsim.report.sharing.table_one import add_private_table_one
from fedsim.results import Run

_PRIVACY = """
    mechanism unit trust neighbouring delta epsilon_requested epsilon_spent epsilon_replace_one
    epsilon_zero_out noise_multiplier clip accounting colluding client_sampling_rate
"""
_WITHHELD = [
    "scores.csv",
    "client_scores.csv",
    "history.csv",
    "predictions.parquet",
    "assignments.parquet",
]
_NOTES = [
    "The exact scores, learning curves and verdicts, the explanations without noise, and any audit: they are "
    "computed from the rows without noise.",
    "The central model's and the clients' own results: those models are not private.",
    "The models of all folds but the first: each spends ε again.",
    "How many clients replied in each round, and what each spent: ε can rely on those draws being secret.",
    "The warnings and notices, and whether there were any; the details of how the table was read; and a "
    "horizon that the settings do not give: they come from the rows without noise.",
    "The rows, the weights, the file's path, the data's checksums and the run's id.",
]
_PRIVATE_TABLES = {
    "private_scores": "client metric estimate low high records",
    "private_importance": "feature importance low high noise_sd",
}
_OBSERVERS = {
    "local": "It holds against the server, the other clients and anyone who reads this copy.",
    "central": "It holds against the other clients and anyone who reads this copy, but not the server.",
    "secagg": "It holds against anyone who reads this copy, and against a server that follows the protocol.",
}


def has_noise(run: Run) -> bool:
    """Whether the run has an ε. At ε = ∞ the private protocol runs without noise."""
    return bool(run.privacy["noise_multiplier"])


def copy_contents(run: Run) -> Contents:
    """Choose what the copy of a run with noise holds."""
    classes, clients = _named(run)
    privacy, obstacles = _privacy(run), list(_obstacles(run))
    summary = common_summary(run, classes, clients)
    declared = run.summary["settings"]["dataset"]["arguments"]
    if summary["data"]["name"] == "table":
        summary["settings"]["dataset"]["arguments"] |= pick(declared, "bounds")
        if declared.get("horizon"):
            summary["horizon"] = run.summary["horizon"]
    if privacy["record"] == "group":  # Another patient in one's place can have another number of rows.
        del summary["data"]["rows"]
        for key in ("central_optimizer", "central_epochs", "alone_epochs"):  # Their defaults follow the rows.
            summary["settings"].pop(key, None)

    if obstacles:
        headline = (
            f"This run has noise, but ε does not cover its model: {'; and '.join(obstacles)}. So this copy "
            "holds only the settings and the table's layout, and no estimate."
        )
        privacy |= {"statement": [headline], "not_covered": ["The model, and all that follows from it."]}
        notes = ["The coefficients and the importances: they follow from that model.", *_NOTES]
        return Contents(summary, privacy, [*_WITHHELD, *_estimate_files(run)], headline, notes)

    privacy |= {"statement": _statement(privacy), "not_covered": list(_not_covered(run))}
    headline = (
        "This run has differential privacy, so this copy holds only the settings and the table's layout, "
        "which are taken as public, and what ε covers: any coefficients, noised scores or noised importances "
        "of one private model. It has no exact scores, since those would tell of the test rows."
    )
    contents = Contents(summary, privacy, [*_WITHHELD, *_estimate_files(run)], headline, list(_NOTES))
    _add_estimates(contents, run, classes)
    add_private_table_one(contents, run)
    gaps = Text("What ε does not cover:", tuple(privacy["not_covered"]))
    contents.sections.append(Section("The privacy guarantee", privacy["statement"], [gaps], upfront=True))
    return contents


def _named(run: Run) -> tuple[set[int], set[int]]:
    """Choose the classes and the clients that keep their names."""
    if "sites" not in run.summary:
        patients = Patients(run)
        return patients.common("label"), patients.common("client")
    # Every site's owner approved the study file, which lists the classes.
    counts_patients = run.privacy.get("record") == "group" or not is_grouped_at_sites(run)
    sizes = [site["rows"] for site in run.summary["sites"]] if counts_patients else []
    clients = {client for client, rows in enumerate(sizes) if rows >= FEWEST}
    return set(range(len(run.summary["classes"]))), clients


def _obstacles(run: Run) -> Iterator[str]:
    """List the reasons why ε does not cover the model."""
    settings = run.summary["settings"]
    if noise_source(run) != "secret":
        yield (
            "the noise came from the seed, so anyone can remove it (privacy.noise_source=secret "
            "prevents that)"
        )
    if settings["privacy"]["preprocessing"] != "private":
        yield "its inputs were scaled by the rows without noise (privacy.preprocessing=exact)"
    if settings.get("start"):
        yield "it began from given weights (start), which may have been trained on the same rows"


def _privacy(run: Run) -> dict[str, Any]:
    """The guarantee's figures. `group` would tell the largest group's size, and the ledger the draws."""
    return pick(run.privacy, _PRIVACY) | {
        "noise_source": noise_source(run),
        "record": run.privacy.get("record", "row"),
        "group": None,
        "ledger": [],
    }


def _statement(privacy: dict[str, Any]) -> list[str]:
    """Word the guarantee from its figures. The stored sentences can speak of the largest group."""
    protected = "all of one client's rows"
    if privacy["unit"] == "record":
        protected = "all rows of one group, such as a patient" if privacy["record"] == "group" else "one row"
    epsilon = epsilon_text(float(privacy["epsilon_spent"]))
    sentences = [
        f"Noise in training limits what the estimates in this copy tell about {protected}: ε = {epsilon} and "
        f"δ = {privacy['delta']:g}, for {privacy['neighbouring']} neighbours. A smaller ε is more private.",
        _OBSERVERS[privacy["trust"]],
        "That ε is for the first fold's federated model, together with its noised statistics.",
    ]
    if float(privacy["epsilon_spent"]) > WEAK_ABOVE:
        sentences.append(f"Above ε = {WEAK_ABOVE} it promises little.")
    return sentences


def _not_covered(run: Run) -> Iterator[str]:
    """List what the copy's ε does not cover."""
    privacy, settings = run.privacy, run.summary["settings"]
    yield (
        "The table's layout is taken as public: the names and kinds of its columns, the size of "
        f"each client, the names of the classes and sites, and whether each has the {FEWEST} rows that a "
        "name needs here."
    )
    yield "The settings, with dataset.bounds, are taken as public. Choosing them by results is outside ε."
    yield "Other runs on the same rows, and copies of them, each spend their own ε."
    if privacy["unit"] == "record" and privacy.get("record") != "group":
        yield "ε is for one row. A person with several rows is protected less."
    if "sites" not in run.summary:
        yield "The split into folds and the partition are taken as public, though they can depend on labels."
    if "sites" not in run.summary or "noise_source" not in privacy:
        yield "The noise is in floating point, which ε takes as exact."
    if privacy["trust"] == "secagg":
        yield "The rounding in secure aggregation, and clients that pool their shares of the noise."
    if settings["attack"]["name"] != "none":
        yield "An attacker's rows are covered only if the attack changes each label by itself."


def _estimate_files(run: Run) -> list[str]:
    """The tables that the settings ask for, and in which a copy could have lines."""
    files = ["coefficients.csv"] if "coefficients" in run.summary else []
    if run.summary["settings"]["explain"]:
        files.append("importance.csv")
    return files


def _add_estimates(contents: Contents, run: Run, classes: set[int]) -> None:
    """Add the first private model's coefficients and noised importances."""
    add_private_fit(contents, run, classes)
    if len(run.summary.get("private_scores", ())) == 1:  # Each further fold spends ε again.
        for name, allowed in _PRIVATE_TABLES.items():
            if (released := run.table(name)) is not None:
                whole_numbers = {"client": "Int64"} if "client" in released else {}
                contents.tables[f"{name}.csv"] = only_columns(released, allowed.split()).astype(whole_numbers)
    explain = run.summary["settings"]["explain"]
    if explain and explain["private_importance"] and (stored := run.table("importance")) is not None:
        noised = stored[(stored["source"] == "private") & (stored["fold"] == 0)]
        columns = ["fold", "source", "feature", "importance", "noise_sd"]
        contents.tables["importance.csv"] = only_columns(noised, columns)
