"""The report of a copy. Apart from the scores and findings in its `Contents`, it is drawn from the copy."""

from dataclasses import replace
from pathlib import Path

from fedsim.report import methods
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Section, Text, tabulate
from fedsim.report.render.page import write_page
from fedsim.report.runs.explanations import Explained
from fedsim.report.runs.groups import Group, group_runs, seed_of, value_text
from fedsim.report.runs.scores import plain_metric
from fedsim.report.sections import effects, patients, private_scores, provenance
from fedsim.report.sections.curves import Curve, curves_figure
from fedsim.report.sections.explanations import at_sites
from fedsim.report.sections.explanations.importance import importance_blocks, leading_sentence
from fedsim.report.sections.opening import copys_lead
from fedsim.report.sharing.contents import Contents
from fedsim.report.words import MODELS
from fedsim.results import Run
from fedsim.types import CENTRAL, FEDERATED
from fedsim.wording import listed

_MOST_FEATURES = 40


def write_copy_page(folder: Path, contents: Contents) -> None:
    """Write report.html, with its findings, figures and tables, into the copy's folder."""
    copy = Run(folder)
    # The sections pass over a table that a run lacks, but a withheld one would be an error.
    # Which settings the user chose matters only between several runs, and a copy does not store it.
    copy.summary = copy.summary | {"withheld": [], "chosen": []}
    [group] = group_runs([copy])
    withheld: list[Block] = [Text("Withheld from this copy:", tuple(contents.notes))]
    sections = [
        Section("What this copy holds", [contents.headline], withheld, upfront=True),
        patients.section([group]),
        *effects.sections([group]),
        *contents.sections,
        _learning_curves(group),
        private_scores.copied_section(group),
        _importance(group),
        provenance.methods_section([group]),
        _settings(group),
    ]
    # findings.json names the folders of a conclusion's runs, and a folder's name holds the run's id.
    nameless = replace(group, runs=())
    answered = [
        replace(
            answer, conclusions=[replace(conclusion, group=nameless) for conclusion in answer.conclusions]
        )
        for answer in contents.answered
    ]
    title, warnings = "Federated learning: a copy for sharing", copy.summary["warnings"]
    described = methods.as_text([group])
    write_page(folder, title, copys_lead(group), answered, sections, described, warnings, ())


def _learning_curves(group: Group) -> Section:
    """Build the section on training, if the copy holds scores by round."""
    if "history.csv" not in group.summary["tables"] or plain_metric(group).name not in group.history():
        return Section("Training")
    curves = [
        Curve(MODELS[model], group, style.COLOURS[model], model, line)
        for model, line in ((FEDERATED, "-"), (CENTRAL, "--"))
        if len(group.history(model))
    ]
    caption = "Test scores during training."
    return Section(
        "Training", [], [curves_figure("learning_curves", caption, [("", curves)], plain_metric(group))]
    )


def _importance(group: Group) -> Section:
    """Build the section on importance, from whichever table of it the copy holds."""
    title, tables = "What the models lean on", group.summary["tables"]
    if "site_importance.csv" in tables:
        return at_sites.section(group)
    if "importance.csv" not in tables or group.summary["data"]["image_shape"]:
        return Section(title)
    if group.noisy:
        return _noised_importance(group.runs[0])
    explained = [Explained(group)]
    return Section(title, leading_sentence(explained), importance_blocks(explained), upfront=True)


def _noised_importance(copy: Run) -> Section:
    """Build the section on the importances that were released with noise."""
    table = copy.table("importance")
    assert table is not None
    leading = table.sort_values("importance", ascending=False, kind="stable").head(_MOST_FEATURES)
    rows = [
        {"feature": line.feature, "share of |SHAP|": line.importance, "SD of the noise": line.noise_sd}
        for line in leading.itertuples()
    ]
    caption = (
        "The private model's leading features, by their mean share of a training row's absolute SHAP values. "
        "The clients released these with noise, within ε. A difference under three SDs may be that noise."
    )
    return Section("What the private model leans on", [], [tabulate("private_importance", caption, rows)])


def _settings(group: Group) -> Section:
    """Build the section on the copy's layout, settings and versions."""
    summary = group.summary
    layout = [f"Clients: {listed(summary['client_names'], 40)}."]
    if group.classes:
        layout.append(f"Classes: {listed(group.classes, 40)}.")
    blocks: list[Block] = [Text(" ".join(layout))]
    if reading := summary["data"]["reading"]:
        rows = [{"column": line["column"], "read as": line["read_as"]} for line in reading]
        blocks.append(tabulate("columns", "The model's columns.", rows, collapsed=True))
    settings = group.settings | {"seed": seed_of(group.runs[0])}
    rows = [{"key": key, "value": value_text(value)} for key, value in settings.items()]
    blocks.append(tabulate("settings", "The settings that a copy may show.", rows, collapsed=True))
    versions = summary["versions"] | {"fedsim's source": summary["code"]}
    rows = [{"package": package, "version": str(version)} for package, version in versions.items()]
    blocks.append(tabulate("versions", "Versions.", rows, collapsed=True))
    return Section("How this was made", [], blocks)
