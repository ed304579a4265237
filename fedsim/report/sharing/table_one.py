"""What a copy may hold of Table 1 and of the Kaplan-Meier curves."""

from fedsim.analyses.table_one.exact import ALL_ROWS
from fedsim.report.sharing.contents import Contents, columns_read_as, only_columns, pick
from fedsim.results import Run

_COLUMNS = "variable level client outcome statistic value low high time at_risk risk"
_TABLES = ("table_one", "table_one_by_outcome")


def add_exact_table_one(contents: Contents, run: Run) -> None:
    """Add Table 1, whose small cells are hidden already. Exact curves show single events, and stay out."""
    if "table_one" not in run.summary or _names_a_rare_class(contents, run):
        return
    _add(contents, run, _TABLES)
    for table in (table for file, table in contents.tables.items() if file.startswith("table_one")):
        # All the digits of a mean would tell how many values it has.
        moments = table["statistic"].isin(["mean", "sd"])
        table.loc[moments, "value"] = [float(f"{value:.4g}") for value in table.loc[moments, "value"]]


def add_private_table_one(contents: Contents, run: Run) -> None:
    """Add the noised Table 1 and curves, if the categories and the times that they go by are public."""
    if "table_one" not in run.summary:
        return
    declared, at_sites = run.summary["settings"]["dataset"]["arguments"], "sites" in run.summary
    categories = set(columns_read_as(run, "category"))
    if not at_sites and categories - set(declared.get("bounds") or ()):
        contents.notes.append("Table 1: a category's name is public only if dataset.bounds lists it.")
    elif not _names_a_rare_class(contents, run):
        _add(contents, run, (*_TABLES, "kaplan_meier") if "horizon" in contents.summary else _TABLES)
        if not at_sites and (curves := contents.tables.get("kaplan_meier.csv")) is not None:
            # A simulation's subgroups are named and cut by the rows.
            contents.tables["kaplan_meier.csv"] = curves[curves["variable"] == ALL_ROWS]


def _names_a_rare_class(contents: Contents, run: Run) -> bool:
    return bool(contents.summary["classes"] != run.summary["classes"])


def _add(contents: Contents, run: Run, names: tuple[str, ...]) -> None:
    contents.summary |= pick(run.summary, "table_one causes")
    for name in names:
        if (table := run.table(name)) is not None:
            contents.tables[f"{name}.csv"] = only_columns(table, _COLUMNS.split()).copy()
