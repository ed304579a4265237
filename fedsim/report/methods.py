"""A paragraph of methods for a paper, made from what a run stores. It says only what the run can show."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedsim.privacy.statement import epsilon_text
from fedsim.report.guarantee import is_seeded
from fedsim.report.runs.effects import Effects
from fedsim.report.runs.groups import Group, seed_of, spent_by, value_text
from fedsim.wording import counted, listed

_MOST_NAMED = 30
_MODELS = {
    "trees": "gradient-boosted trees",
    "stumps": "an additive model of boosted stumps",
    "logistic": "a linear model",
    "centred_logistic": "a linear model",
    "mlp": "a multilayer perceptron",
}
_SPLITS = {
    "random": ("one split of the rows into a training and a test set", "{folds}-fold cross-validation"),
    "site": ("holding out whole sites", "{folds}-fold cross-validation that held out whole sites"),
    "time": (
        "holding out the latest rows",
        "testing on each of {folds} periods after training on earlier rows",
    ),
}
_TRUST = {
    "local": "Each client added its own noise, so the guarantee holds against the server too.",
    "central": "The server added the noise, and so has to be trusted.",
    "secagg": "The clients shared the noise among them, under secure aggregation.",
}
_OPTIONS = {
    "personal": "Personal models used",
    "compression": "Updates were compressed by",
    "attack": "Some clients attacked by",
}
_SOFTWARE = {"flwr": "Flower", "torch": "PyTorch", "numpy": "NumPy", "pandas": "pandas"}


def paragraph(group: Group) -> str:
    """Write a setting's methods: the data, the model, its validation, privacy and the software."""
    effects = Effects(group) if "coefficients" in group.summary else None
    describe = _frozen if group.is_frozen else _training
    model = _glm(effects) if effects else describe(group)
    parts = (_data(group), model, _validation(group), _privacy(group), _software(group))
    return " ".join(sentence for part in parts for sentence in part if sentence)


def as_text(groups: Sequence[Group]) -> str:
    """Write methods.txt: a paragraph for each setting, below its label."""
    return "\n".join(
        f"{group.label}\n{paragraph(group)}\n" if group.label else f"{paragraph(group)}\n" for group in groups
    )


def _quoted(names: Sequence[str]) -> str:
    return listed([f"“{name}”" for name in names], _MOST_NAMED)


def _part(group: Group, key: str) -> str:
    """Name a part of the settings with its arguments, as in "dirichlet (alpha=0.5)"."""
    return f"{group.settings[key]}{_arguments(group, key)}"


def _arguments(group: Group, key: str) -> str:
    given: Mapping[str, Any] = group.summary["settings"][key]["arguments"]
    words = [f"{name}={value_text(value)}" for name, value in given.items() if value is not None]
    return f" ({', '.join(words)})" if words else ""


def _data(group: Group) -> Iterator[str]:
    """Say whose rows were analysed, and what the outcome was."""
    summary, clients = group.summary, len(group.summary["client_names"])
    rows = summary["data"].get("rows")
    data = f"{rows:,} rows" if rows else "the rows"
    if group.at_sites:
        sizes = [site.get("rows", 0) for site in summary["sites"]]
        unit = "groups" if group.runs[0].privacy.get("record") == "group" else "rows"
        data = f"{sum(sizes):,} {unit}" if all(sizes) and group.owner is None else "the rows"
        if summary.get("rehearsal"):
            yield f"We analysed {data} of {counted(clients, 'site')} in a rehearsal on one machine."
        else:
            yield f"We analysed {data} of {counted(clients, 'site')}, each of which kept its own rows."
    else:
        data += "" if group.settings["dataset"] == "table" else f" of the data set {group.data_name}"
        held = f"each of {counted(clients, 'site')} held its own rows"
        if not group.clients_are_sites:
            held = f"a partition, {_part(group, 'partition')}, dealt them to {counted(clients, 'client')}"
        yield f"We analysed {data} in a simulated federation, in which {held}."
    target = summary.get("target") or group.settings.get("dataset.target")
    if group.task == "survival":
        competing = ", with competing events" if summary.get("causes", 1) > 1 else ""
        yield f"The outcome was the time “{target}” to the event in “{summary['event']}”{competing}."
    elif group.task == "regression":
        yield f"The outcome was the number “{target}”."
    elif len(classes := group.classes) == 2:
        yield f"The outcome was “{classes[1]}” against “{classes[0]}”" + (
            f" in “{target}”." if target else "."
        )
    else:
        yield f"The outcome{f' “{target}”' if target else ''} had {len(classes)} classes."


def _glm(effects: Effects) -> Iterator[str]:
    """Describe a GLM: its terms, its fit, the sites, the gaps and its errors."""
    group, facts = effects.group, effects.facts
    features = group.summary["features"]
    if facts["formula"]:
        terms = f"the terms {facts['formula']}"
    elif facts["variables"]:  # A copy for sharing has no formula, which can quote a category.
        terms = f"terms that include {_quoted(effects.table['variable'].dropna().unique().tolist())}"
    else:
        terms = _quoted(features) if 0 < len(features) <= _MOST_NAMED else "all columns"
    yield f"We fitted {_glm_kind(effects)} on {terms}."
    for name, knots in effects.document.get("knots", {}).items():
        kind = "restricted cubic spline" if name.startswith("cr") else "B-spline"
        yield f"The {kind} {name} had knots at {listed([f'{knot:g}' for knot in knots], _MOST_NAMED)}."
    if facts["site_intercepts"]:
        yield "Each site had an intercept of its own."
        if remedy := facts.get("small_sites"):
            method = "maximised the likelihood conditional on each site's count of each outcome"
            if remedy == "corrected":
                method = "were corrected for the first-order bias of maximum likelihood"
            elif group.task == "survival":
                method = "were those of a Cox model stratified by site, with Efron's handling of ties"
            yield f"Since the sites were many for their size, the other coefficients {method}."
    elif group.clients_are_sites:
        yield "The model was not adjusted for the site."
    if shrunken := len(facts["shrunken_sites"]):
        yield (
            f"At {counted(shrunken, 'site')} it had no finite estimate, as where all rows have one outcome, "
            "and was shrunk to the mean by a normal prior with an SD of 1."
        )
    yield gaps(effects)
    yield from _estimation(effects)
    if omitted := list(facts["omitted"]):
        yield f"No estimate is reported for {_quoted(omitted)}, which the data could not support."


def _glm_kind(effects: Effects) -> str:
    group = effects.group
    if group.task == "regression":
        return "a linear regression"
    if group.task != "survival":
        return "a logistic regression" if len(group.classes) == 2 else "a multinomial logistic regression"
    if effects.measure != "hazard ratio":
        return "a discrete-time logistic hazard model"
    model = "a proportional hazards model"
    if group.summary.get("causes", 1) > 1:
        model = "cause-specific proportional hazards models"
    baselines = {
        "log": " with a piecewise constant baseline",
        "cloglog": " in discrete time (complementary log-log)",
    }
    return model + baselines.get(effects.document.get("link", ""), "")


def gaps(effects: Effects, briefly: bool = False) -> str:
    """Say how many rows had gaps, and what was done. Empty where the rows are no table."""
    facts = effects.facts
    if effects.group.summary["data"]["kind"] != "table" or not facts["missing"]:
        return ""
    if (count := facts.get("rows_with_gaps")) == 0:
        return "No row had a missing value."
    had = ""
    if count:
        total = facts["rows"] + count * (facts["missing"] == "complete")
        had = f"{counted(count, 'row')} ({count / total:.1%}) had a missing value"
    if facts["missing"] == "complete":
        return (
            f"{had}, and {'was' if count == 1 else 'were'} left out."
            if had
            else "Rows with a missing value were left out."
        )
    if facts["missing"] == "indicator":
        done = "were set to the mean, with an indicator term, which leaves confounding in"
    elif not facts["imputations"]:
        return ""
    elif briefly:
        done = f"were imputed {facts['imputations']} times"
    else:
        outcome = "the event, the cumulative hazard" if effects.group.task == "survival" else "the outcome"
        site = ", the site" if facts["site_intercepts"] else ""
        done = (
            f"were taken as missing at random and imputed {facts['imputations']} times by chained "
            f"equations, from {outcome}{site} and the other predictors; estimates were pooled by "
            "Rubin's rules"
        )
    return f"{had}; these values {done}." if had else f"Missing values {done}."


def _estimation(effects: Effects) -> Iterator[str]:
    """Say how a GLM was fitted, to which rows, and where its intervals come from."""
    facts, group = effects.facts, effects.group
    rows = "all rows" if facts["fit"] == "all rows" else "the training rows of the first fold"
    if facts["errors"] == "private":
        huber = ", with Huber's residuals" if group.task == "regression" else ""
        yield (
            f"The final model was fitted to {rows} by {group.settings['rounds']} noisy Newton steps on the "
            f"clients' sums, in which rows with extreme predictors were weighed down{huber}."
        )
        if "rows_noise_sd" in facts:
            yield f"By a noised count, about {facts['rows']:,} complete rows were in the fit."
        noise = " and the noise" if group.noisy else ""
        yield f"The 95% confidence intervals are Wald intervals that allow for sampling{noise}."
    elif group.mechanism != "none":
        yield f"The model was fitted to {rows} by noisy gradient steps, and its estimates have no intervals."
    else:
        how = f"with a ridge penalty of {facts['l2']:g}" if facts["l2"] else "by maximum likelihood"
        yield (
            f"The final model was fitted to {rows} {how}, by Newton's method on the clients' summed "
            "gradients and Hessians, which gives the fit to the pooled rows."
        )
    if facts["errors"] == "model-based":
        yield "The 95% confidence intervals are Wald intervals from model-based standard errors."
    elif facts["errors"] == "cluster-robust":
        column = group.settings.get("dataset.group_column")
        clusters = f"“{column}”" if column else "groups of rows"
        yield f"The 95% confidence intervals are Wald intervals from standard errors clustered by {clusters}."
    elif facts["l2"]:
        yield "Because of the penalty no confidence intervals are given."
    if facts["between_sites"]:
        yield f"The error of {_quoted(facts['between_sites'])} came from leaving out each site in turn."
    if len(effects.tests):
        yield "The terms of a variable were tested jointly by Wald tests."
    if "proportional_hazards.csv" in group.summary["tables"]:
        yield "Proportional hazards were checked by score tests of a trend over the events' ranks in time."
    if facts["errors"] and len(effects.estimated) > 1:
        yield "No adjustment was made for multiple comparisons."


def _training(group: Group) -> Iterator[str]:
    """Describe the training of a model that has no coefficients."""
    settings, name = group.settings, group.settings["model"]
    model = _MODELS.get(name, "a generalised linear model" if name == "glm" else f"the model {name}")
    model += "" if name == "glm" else _arguments(group, "model")
    rounds = f"up to {counted(settings['rounds'], 'round')}"
    if name in ("trees", "stumps"):
        yield f"We trained {model} for {rounds}, from the clients' summed histograms of gradients."
    elif name == "glm":
        yield f"We fitted {model}, from the clients' summed gradients and Hessians."
    else:
        yield f"We trained {model} for {rounds} of {_part(group, 'strategy')}. {_local_steps(group)}"
    if group.summary["data"]["kind"] == "table" and name not in ("trees", "stumps", "glm"):
        yield "Numbers were standardised, categories one-hot encoded, and missing numbers set to the centre."
    if settings["participation"] < 1:
        yield f"{settings['participation']:.0%} of the clients took part in each round."
    if settings["balance_classes"]:
        yield "The loss was weighed to balance the classes."
    if settings["patience"]:
        watched = f"the {settings['stop_on']} rows"
        yield f"Training stopped after {counted(settings['patience'], 'round')} without gain on {watched}."
    if settings.get("start"):
        yield "Training began from given weights."
    for key, words in _OPTIONS.items():
        if settings[key] != "none":
            yield f"{words} {_part(group, key)}."
    for key, words in (("dropout", "failed to reply"), ("stragglers", "finished only part of their epochs")):
        if settings.get(key):
            yield f"In each round {settings[key]:.0%} of the clients {words}."
    if not group.folds or any(file.startswith("models/foldall-MF") for file in group.summary["checksums"]):
        yield "The final model was trained on all rows."


def _local_steps(group: Group) -> str:
    """Say what a client does in a round."""
    settings, size = group.settings, group.settings["optimizer.batch_size"]
    optimizer = f"{settings['optimizer.name']} at a learning rate of {settings['optimizer.lr']:g}"
    if (
        group.mechanism != "none"
        and settings["privacy.unit"] == "record"
        and settings["privacy.trust"] != "local"
    ):
        return f"In a round each client sent one sum of gradients, and the server took a step of {optimizer}."
    batches = f"batches of {size}" if size else "full batches"
    epochs = counted(settings["local_epochs"], "epoch")
    return f"In a round each client ran {epochs} of {optimizer}, in {batches}."


def _frozen(group: Group) -> Iterator[str]:
    """Describe the model that was validated."""
    if group.is_apparent:
        yield "We scored an equation on rows that it was fitted to, so its scores are apparent ones."
    elif equation := group.settings.get("model.equation"):
        yield f"We validated a frozen equation in {equation['formula']}, with the {equation['link']} link."
    else:
        yield f"We validated a frozen model ({group.settings['model']})."
    yield "It was applied to all rows as it was given, with no refitting or recalibration."


def _validation(group: Group) -> Iterator[str]:
    """Say how the model was scored and explained."""
    settings, summary = group.settings, group.summary
    if not group.folds:
        yield "No rows were held out, so predictive performance was not assessed."
        return
    if not group.is_frozen:
        design = _SPLITS[settings["split"]][group.folds > 1].format(folds=group.folds)
        seeds = f", repeated with {len(group.runs)} seeds" if len(group.runs) > 1 else ""
        yield f"Predictive performance was assessed by {design}{seeds}."
        if column := settings.get("dataset.group_column"):
            yield f"Rows with the same “{column}” stayed in one fold."
    scores = "accuracy, macro-F1 and cross-entropy"
    if group.task == "survival":
        horizon = f" at a time of {summary['horizon']:g}" if summary.get("horizon") else ""
        scores = f"Harrell's C-index and the calibration of the risks{horizon}"
    elif group.task == "regression":
        scores = "RMSE, R² and the calibration slope"
    elif group.has_risks:
        scores = "AUROC, the Brier score, the calibration slope, and observed against predicted risk"
    if group.at_sites and group.noisy and group.owner is None:
        if "private_scores.csv" in summary["tables"]:
            yield f"We report {scores}, from noised sums, with 95% intervals that include the noise."
    elif group.at_sites:
        yield f"We report {scores}, which each site computed on its own test rows, with 95% intervals."
    elif "scores.csv" in summary["tables"]:
        yield f"We report {scores}, with 95% intervals from a bootstrap of the test rows."
    baselines = []
    if settings.get("central_epochs") and not group.at_sites:
        baselines.append("a model of the pooled rows")
    stays_at_sites = group.at_sites and group.noisy and group.owner is None
    if settings["alone"] and not stays_at_sites:
        baselines.append("each client's own model")
    if baselines:
        yield f"The federated model was compared with {' and with '.join(baselines)}."
    explained = summary.get("explanations") or {}
    if explained.get("method"):
        values = "SHAP values" if explained.get("is_shap", True) else "attributions"
        yield f"Predictions were explained by {values} (method: {explained['method']})."


def _privacy(group: Group) -> Iterator[str]:
    """State the guarantee, and what lies outside it."""
    if not group.noisy:
        masked = group.summary["settings"]["privacy"]["trust"] == "secagg"
        yield "No differential privacy was applied" + (
            "; the clients' sums were masked by secure aggregation." if masked else "."
        )
        return
    privacy = max(group.runs, key=spent_by).privacy
    epsilon = epsilon_text(float(privacy["epsilon_spent"]))
    unit = "client" if privacy["unit"] == "client" else privacy.get("record", "row")
    subject = "The scores were released" if group.is_frozen else "The model was fitted"
    yield (
        f"{subject} with differential privacy for each {unit}, at ε = {epsilon} "
        f"and δ = {privacy['delta']:g} ({privacy['mechanism'].capitalize()} noise, {privacy['neighbouring']} "
        "neighbours)."
    )
    yield _TRUST[privacy["trust"]]
    if is_seeded(group):
        yield "The noise was drawn from the seed: it shows the cost of privacy, and protects nothing."
    if group.settings["privacy.preprocessing"] != "private":
        yield "The inputs were scaled without noise, outside the guarantee."
    if not group.at_sites and "withheld_notes" not in group.summary:
        exact = "The exact scores and explanations" if group.folds else "The exact figures"
        yield f"{exact} of this simulation lie outside the guarantee."
    if group.folds * len(group.runs) > 1 and not group.at_sites:
        yield "The guarantee is that of one training: each fold and seed spends ε again."


def _software(group: Group) -> Iterator[str]:
    versions, seeds = group.summary["versions"], [str(seed_of(run)) for run in group.runs]
    packages = [f"{name} {versions[key]}" for key, name in _SOFTWARE.items() if versions.get(key)]
    release = f"fedsim {versions['fedsim']}" if versions.get("fedsim") else "fedsim"
    yield (
        f"The analysis used {release} (source {group.summary['code'][:8]}) on Python {versions['python']}, "
        f"with {listed(packages)}, and the {'seeds' if seeds[1:] else 'seed'} {listed(seeds, _MOST_NAMED)}."
    )
    if group.noisy and not is_seeded(group):
        yield "The noise was secret, and does not follow from the seed."
