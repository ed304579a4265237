"""Writing the study file, from the coordinator's keys and the sites' descriptions of their files."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.doubts import OpenQuestions
from fedsim.data.outcome import Outcome
from fedsim.data.tables.cells import TRUTH, as_list, as_text, canonical, key_of
from fedsim.data.tables.columns import is_range
from fedsim.data.tables.roles import levels_of
from fedsim.errors import DataError, SettingsError, suggestion
from fedsim.settings.experiment import Experiment
from fedsim.settings.glm_choice import table_keys
from fedsim.sites.description import BLANK, DROPPED, ROLES, UNUSABLE, Description
from fedsim.sites.design import held_out_sites, resolve_study_file
from fedsim.sites.hub.declaring import class_questions, declare, unknown_class_questions
from fedsim.sites.roster import Roster
from fedsim.sites.study_file import FORMAT, KINDS, TABLE_KEYS, StudyFile, parse_study_file, plain_settings
from fedsim.store.files import strict
from fedsim.tasks.classification import Classification
from fedsim.tasks.regression import Regression
from fedsim.tasks.survival import Survival
from fedsim.validation import is_auto
from fedsim.wording import listed

_NEARLY_BLANK = f"at each site it is {BLANK}, but for a few rows at most. dataset.bounds would keep it"
_BY_COLUMN = ("bounds", "missing", "units")
_LISTS = ("drop", "categories", "features", "confirm", "subgroups")
_ROLE_KEYS = dict(zip(ROLES, ("target", "event", "group_column"), strict=True))


def draft(
    experiment: Experiment, keys: Mapping[str, Any], sites: Sequence[Description], roster: Roster
) -> tuple[StudyFile, list[str]]:
    """Draft the study file from the sites' descriptions, and return it with notices.

    `keys` are those of `dataset`. The `roster` goes into a study that masks its sums.
    """
    names = [description.site for description in sites]
    if len(set(names)) < max(len(names), 2):
        raise SettingsError(f"A study needs two or more different sites, and got {listed(names) or 'none'}.")
    sites = [sites[place] for place in study_order(names)]
    names = [description.site for description in sites]
    if not is_auto(experiment.clients) and experiment.clients != len(sites):
        raise SettingsError(f"clients={experiment.clients}, and there are {len(sites)} sites. Leave it out.")
    if experiment.privacy.enabled and is_auto(experiment.folds):  # Each fold would spend ε again.
        experiment = replace(experiment, folds=1)
    notices: list[str] = []
    keys = {
        **keys,
        **{key: value for key, value in table_keys(experiment.model, dict(keys)).items() if value},
    }
    table = {key: keys[key] for key in TABLE_KEYS if key in keys} | _roles(keys, sites)
    columns = _columns(keys, sites, notices)
    spelt = {canonical(name): name for name in (*columns, *filter(None, map(table.get, _ROLE_KEYS.values())))}
    for key in (*_BY_COLUMN, "categories"):
        if isinstance(given := table.get(key), Mapping):
            table[key] = {
                spelt[name]: value for name, value in _by_canonical_name(given).items() if name in spelt
            }
        elif key == "categories" and given is not None:
            table[key] = [spelt[name] for name in _canonical_names(given) if name in spelt]
    for key in {"confirm", "subgroups"} & table.keys():
        table[key] = [spelt.get(name, name) for name in _canonical_names(table[key])]
    _require_one_target(keys, table, sites)
    task, values = _task(keys, table, sites, notices)
    declared = declare(sites, columns, table)
    table |= {"units": declared.units} if declared.units else {}
    notices += [
        f"{question.text} That site's `check` is likely to ask about it."
        for question in declared.differences
        if question.column not in table.get("confirm", ())
    ]
    rows, settings = sum(site.rows for site in sites), plain_settings(experiment)
    study_file = StudyFile(
        FORMAT, names, rows, strict(table), strict(task), values, columns, settings, {}, declared.values
    )
    resolved = resolve_study_file(study_file)
    held_out_sites(resolved.experiment, 0)  # It refuses more folds than sites.
    if experiment.privacy.trust == "secagg" != resolved.experiment.privacy.trust:
        raise SettingsError(
            "Without privacy.epsilon, privacy.trust=secagg masks only the sums of model=glm and model=trees: "
            "a network's weights would leave unmasked. Give privacy.epsilon, or leave privacy.trust out."
        )
    study_file = replace(study_file, resolved=plain_settings(resolved.experiment))
    if (
        resolved.experiment.model.target == "glm"
        and experiment.privacy.enabled
        and resolved.experiment.rounds
    ):
        study_file = _with_listed_categories(study_file, notices)
    if study_file.masked:
        study_file = replace(study_file, roster={name: roster[name] for name in names})
    return parse_study_file(study_file.text, "that these keys make"), notices


def _with_listed_categories(study_file: StudyFile, notices: list[str]) -> StudyFile:
    """List in the bounds the common categories that the owners declared, since a private GLM needs names."""
    bounds = dict(study_file.table.get("bounds") or {})
    for name, kind in study_file.columns.items():
        if kind == "category" and name not in bounds and name in study_file.values:
            bounds[name] = study_file.values[name]
            notices.append(
                f"The categories of '{name}' are {listed(bounds[name], 12)}, as the sites declared them. "
                "Rows with any other are left out of the fit, unless dataset.bounds lists it."
            )
    return replace(study_file, table=study_file.table | {"bounds": bounds}) if bounds else study_file


def _require_one_target(
    keys: Mapping[str, Any], table: Mapping[str, Any], sites: Sequence[Description]
) -> None:
    """Raise the questions on the sites' classes."""
    target = table["target"]
    if target in table.get("confirm", ()) or keys.get("task") == Regression.name:
        return
    positive, declared = (
        as_list(keys.get("positive")),
        "task" in keys or target in table.get("categories", ()),
    )
    questions = list(class_questions(sites, target, declared or "positive" in keys, positive))
    questions += () if declared else unknown_class_questions(sites, target, positive)
    if questions:
        opening = (
            "The sites' classes raise {}. An owner gives dataset.recode or dataset.missing to `describe`, "
            "and then to `approve`."
        )
        raise OpenQuestions(questions, keys, opening)


def study_order(names: Sequence[str]) -> list[int]:
    """Sort sites as a table's are, so that each has the number, and the draws, that a simulation gives it."""
    return list(np.argsort(levels_of(pd.Series(names)).codes, kind="stable").tolist())


def _canonical_names(names: Any) -> list[str]:
    return [canonical(as_text(name)) for name in as_list(names)]


def _by_canonical_name(given: Mapping[Any, Any]) -> dict[str, Any]:
    return {canonical(as_text(name)): value for name, value in given.items()}


def _values_at_sites(by_site: Mapping[str, Any]) -> str:
    """Say which sites have which value, as in "number at a and b; category at c"."""
    sites_by_value: dict[Any, list[str]] = {}
    for site, value in by_site.items():
        sites_by_value.setdefault(value, []).append(site)
    return "; ".join(f"{value} at {listed(sites)}" for value, sites in sites_by_value.items())


def _roles(keys: Mapping[str, Any], sites: Sequence[Description]) -> dict[str, str]:
    """Find the target, event and group columns, on which all sites must agree."""
    columns = {}
    for role, key in _ROLE_KEYS.items():
        named = {description.site: description.named(role) for description in sites}
        if len({canonical(name or "") for name in named.values()} | set(_canonical_names(keys.get(key)))) > 1:
            at_sites = _values_at_sites(
                {site: f"'{name}'" if name else "not given" for site, name in named.items()}
            )
            at_hub = f", and '{keys[key]}' here" if key in keys else ""
            raise DataError(
                f"dataset.{key} is {at_sites}{at_hub}. Each site must describe its file with the same."
            )
        if name := named[sites[0].site]:
            columns[key] = name
    return columns


def _columns(keys: Mapping[str, Any], sites: Sequence[Description], notices: list[str]) -> dict[str, str]:
    """Choose the features and their kinds, in the first file's order.

    An error names every column in which the files differ.
    """
    kinds_by_site = {description.site: _by_canonical_name(description.columns) for description in sites}
    spelt: dict[str, str] = {}
    for name in (name for site in sites for name in site.columns):
        spelt.setdefault(canonical(name), name)
    dropped = {*_canonical_names(keys.get("drop")), *_canonical_names(keys.get("client_column"))}
    chosen = _canonical_names(keys.get("features"))
    dropped |= spelt.keys() - {*chosen} if "features" in keys else set()
    bounds, missing, units = (
        _by_canonical_name(given) if isinstance(given := keys.get(key), Mapping) else {} for key in _BY_COLUMN
    )
    in_lists = (name for key in _LISTS for name in _canonical_names(keys.get(key)))
    for name in {*in_lists, *bounds, *missing, *units} - spelt.keys():
        raise DataError(f"No site's file has a column '{name}'. {suggestion(name, spelt.values())}")
    rows, columns, faults = {description.site: description.rows for description in sites}, {}, []
    for key, name in spelt.items():
        kinds = {site: site_kinds.get(key, "absent") for site, site_kinds in kinds_by_site.items()}
        read = {site: kind for site, kind in kinds.items() if kind in KINDS}
        unusable = sum(rows[site] for site, kind in kinds.items() if kind == UNUSABLE)
        declared = key in _canonical_names(keys.get("categories"))
        if key in dropped or set(kinds.values()) & set(ROLES):
            continue
        if DROPPED in kinds.values():
            notices.append(f"Column '{name}' is left out: it is {_values_at_sites(kinds)}.")
        elif "absent" in kinds.values():
            faults.append(f"'{name}' is {_values_at_sites(kinds)}")
        elif key in bounds and not (read or declared or unusable):
            columns[name] = _declared_kind(bounds[key])
        elif not declared and (not read or unusable > sum(map(rows.__getitem__, read))):
            why = "it looks like an identifier, or free text" if unusable else _NEARLY_BLANK
            notices.append(f"Column '{name}' is left out: {why}.")
        elif kind := "category" if declared else _common_kind(set(read.values())):
            columns[name] = kind
        else:
            faults.append(f"'{name}' is {_values_at_sites(read)}")
    if faults:
        raise DataError(
            "The files' columns differ:\n"
            + "".join(f"- {fault}\n" for fault in faults)
            + "Give them the same "
            "names and notation with dataset.rename and dataset.recode, leave them out with dataset.drop, or "
            "name categories in dataset.categories."
        )
    if not columns:
        raise DataError(f"The files have no column left to learn from. {' '.join(notices)}")
    return columns


def _declared_kind(bounds: Sequence[Any]) -> str:
    """Infer from its bounds the kind of a column that no site could describe."""
    return "number" if is_range(bounds) else "category"


def _common_kind(kinds: set[str]) -> str | None:
    """Return the kind that fits a column at all sites, or None.

    A number or a category may have only the values 0 and 1, or yes and no, at one site.
    """
    wider = kinds - {"yes/no"} or kinds
    return wider.pop() if len(wider) == 1 and kinds != {"yes/no", "date"} else None


def _task(
    keys: Mapping[str, Any], table: dict[str, Any], sites: Sequence[Description], notices: list[str]
) -> tuple[dict[str, Any], list[str]]:
    """Choose the study's task, and return it with the target's values that the sites have named."""
    target, tasks = table["target"], {description.site: description.task for description in sites}
    ends = table.get("bounds", {}).get(target)
    outcome = Outcome(pd.DataFrame(), target, event=table.get("event"), bounds=ends)
    if "event" in table:
        horizons = [site.horizon for site in sites if site.horizon]
        if not (horizons or "horizon" in keys):
            raise DataError(
                "No site has enough events to suggest a time of follow-up. Give one with dataset.horizon."
            )
        horizon = keys.get("horizon") or statistics.median_low(horizons)
        survival = Survival(target, table["event"], float(horizon), outcome.public_range())
        return replace(survival, causes=2 if as_list(table.get("competing")) else 1).to_json(), []
    if keys.get("task") == Regression.name or Regression.name in tasks.values():
        if "positive" in keys or keys.get("task", Regression.name) != Regression.name:
            raise DataError(
                f"'{target}' is described for {_values_at_sites(tasks)}. "
                "Give each site the same dataset.task."
            )
        return Regression(target, outcome.public_range()).to_json(), []
    named = {key_of(value): value for site in sites[::-1] for value in site.target_values}
    values = _with_positive(target, dict(sorted(named.items())), as_list(keys.get("positive")), notices)
    if len(values) < 2:
        raise DataError(
            f"The sites name {len(values)} of the classes of '{target}', and a classifier needs two or more. "
            "A site names only a class that enough of its rows have."
        )
    frame, positive = pd.DataFrame({target: values}, dtype=object), as_list(keys.get("positive"))
    task = Outcome(frame, target, "classification", positive=positive).read()[0]
    orders = {tuple(site.target_values) for site in sites}
    if not positive and len(orders) == 1 and isinstance(task, Classification):
        [order] = orders  # Labelled classes come in the order of their codes, if all sites agree on that.
        task = replace(task, classes=order) if order != levels_of(pd.Series(order)).names else task
    return task.to_json(), values


def _with_positive(
    target: str, named: Mapping[str, str], positive: list[Any], notices: list[str]
) -> list[str]:
    """List the classes that the sites named, and the positive ones that none of them did."""
    answers = {TRUTH[key] for key in named} if named.keys() <= TRUTH.keys() else set()
    unnamed = [
        text
        for text in map(as_text, positive)
        if key_of(text) not in named and TRUTH.get(key_of(text)) not in answers
    ]
    if unnamed and len(unnamed) == len(positive):
        raise DataError(
            f"No site names '{unnamed[0]}' (dataset.positive) among the values of '{target}'. "
            + suggestion(unnamed[0], named.values())
        )
    notices += [f"No site names '{label}' (dataset.positive): it is rare, or misspelt." for label in unnamed]
    return [*named.values(), *unnamed]
