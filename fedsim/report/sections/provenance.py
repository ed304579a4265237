"""The sections on provenance: the methods, settings, data, code and versions."""

from collections.abc import Sequence

from fedsim.report.methods import paragraph
from fedsim.report.render.blocks import Block, Section, Shown, TableBlock, Text, tabulate
from fedsim.report.runs.groups import Group, seed_of, value_text, varying
from fedsim.report.runs.selection import LeftOut
from fedsim.report.runs.series import by_data
from fedsim.report.words import about, joined
from fedsim.wording import file_name


def methods_section(groups: Sequence[Group]) -> Section:
    """Build the section with the first setting's paragraph of methods."""
    which = (
        f"For “{groups[0].label}”; methods.txt has each setting's" if groups[1:] else "Also in methods.txt"
    )
    note = f"{which}. It is made from the settings: add how the patients were chosen, and read it through."
    return Section("Methods", [], [Text(note), Text(paragraph(groups[0]))])


def section(groups: Sequence[Group], left_out: LeftOut) -> Section:
    """Build the section on how the runs were made."""
    runs = [run for group in groups for run in group.runs]
    blocks: list[Block] = []
    if left_out:
        rows = [{"run": name, "why": reason} for name, reason in left_out]
        blocks.append(tabulate("left_out", "Runs that this report leaves out.", rows))
    if notices := dict.fromkeys(notice for run in runs for notice in run.summary["notices"]):
        blocks.append(Text("Notes on the settings:", tuple(notices)))
    for label, same in by_data(groups):
        data = same[0].summary["data"]
        digest = f" The file's SHA-256 is {data['file_sha256']}." if data["file_sha256"] else ""
        if data["reading"]:
            rows = [
                {key.replace("_", " "): text for key, text in column.items()} for column in data["reading"]
            ]
            caption = about(label, f"how each column was read, or why it was left out.{digest}")
            blocks.append(tabulate(file_name("data_reading", label), caption, rows, collapsed=True))
        elif digest:
            blocks.append(Text(about(label, digest.strip())))
    versions: dict[str, dict[str, None]] = {}
    for run in runs:
        for package, version in {**run.summary["versions"], "fedsim's source": run.summary["code"]}.items():
            versions.setdefault(package, {})[str(version)] = None
    rows = [{"package": package, "version": ", ".join(used)} for package, used in versions.items()]
    if all("timings" in run.summary for run in runs):  # A site's own folder has none.
        blocks.append(_runs(groups))
    blocks += [*_settings(groups), tabulate("versions", "Versions.", rows, collapsed=True)]
    return Section("How this was made", [], blocks)


def _runs(groups: Sequence[Group]) -> TableBlock:
    """Tabulate the runs, with their time and training path."""
    mixed = len({run.summary["code"] for group in groups for run in group.runs}) > 1
    rows = [
        {
            "setting": group.label,
            "seed": seed_of(run),
            "folder": run.folder.resolve().name,
            "created": run.summary["created"][:19],
            "fedsim's source": run.summary["code"][:8] if mixed else None,
            "seconds": Shown(seconds := run.summary["timings"]["total"], f"{seconds:.1f}"),
            "training path": joined(
                *(f"{kind}: {path}" for kind, path in run.summary.get("paths", {}).items() if path)
            ),
        }
        for group in groups
        for run in group.runs
    ]
    return tabulate("runs", "The runs in this report, and the code path that trained each.", rows)


def _settings(groups: Sequence[Group]) -> list[TableBlock]:
    """Tabulate the settings that differ, and those that all runs share."""
    differing = varying([group.settings for group in groups])
    shared = [
        {"key": key, "value": value_text(value)}
        for key, value in groups[0].settings.items()
        if key not in differing
    ]
    if not differing:
        caption = "Every setting, with the recipe's choices filled in."
        return [tabulate("settings", caption, shared, collapsed=True)]
    rows = [
        {
            "setting": group.label,
            **{key: value_text(group.settings[key]) if key in group.settings else None for key in differing},
        }
        for group in groups
    ]
    caption = "Settings that differ, whether you or a recipe chose them."
    return [
        tabulate("settings_varied", caption, rows, collapsed=True),
        tabulate("settings", "Settings that all runs share.", shared, collapsed=True),
    ]
