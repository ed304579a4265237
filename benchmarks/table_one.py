"""The figures of docs/table-one.md: the error of a private Table 1 and curve, and their intervals' coverage.

    python benchmarks/table_one.py [DRAWS]

The stroke table in FEDSIM_DATA is dealt to four sites. Only the noise is drawn anew.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd

import fedsim
from fedsim.analyses.analysis import Results, TrainedFold
from fedsim.analyses.table_one.analysis import TableOne
from fedsim.federation.flower.grids import LocalEngine
from fedsim.study.run import prepare
from fedsim.training.prepare import prepare_fold
from fedsim.training.simulated import SimulatedClients

BOUNDS = {
    "AGE": [16, 100],
    "RSBP": [70, 300],
    "RDELAY": [0, 48],
    "SEX": ["F", "M"],
    "RCONSC": ["D", "F", "U"],
    "STYPE": ["LACS", "OTH", "PACS", "POCS", "TACS"],
    "TD": [0, 2000],
}
FEATURES = [*list(BOUNDS)[:-1], "RATRIAL", "RVISINF", "RSLEEP", "RXASP"]


def drawn_tables(epsilon: float, trust: str, draws: int) -> dict[str, pd.DataFrame]:
    """Release the tables so many times, each with other noise."""
    rows = pd.read_csv(Path(os.environ["FEDSIM_DATA"]) / "stroke" / "survival.csv")
    keys = {"event": "DIED", "horizon": 180, "features": FEATURES, "bounds": BOUNDS, "confirm": ["TD"]}
    table = fedsim.Table(rows.assign(site=rows.index % 4), "TD", client_column="site", **keys)
    privacy = fedsim.Privacy(epsilon=epsilon, trust=trust)
    settings = {"folds": 1, "central_epochs": 0, "alone": False, "explain": None, "table_one": True}
    design, results = prepare(fedsim.Experiment(dataset=table, privacy=privacy, **settings)).design, Results()
    [fold], engine = design.folds, LocalEngine()
    encodings = prepare_fold(design, fold, SimulatedClients.of_fold(design, fold, engine))
    for _ in range(draws):
        clients = SimulatedClients.of_fold(replace(design, key=os.urandom(32)), fold, engine)
        TableOne(design, None, results).add_fold(TrainedFold(fold, clients, encodings, {}))
    return {file: pd.concat(pieces) for file, pieces in results.tables.items()}


def summary(lines: pd.DataFrame, value: str = "value", unit: float = 1.0) -> str:
    lines = lines.dropna(subset=[value, "exact"])
    error = unit * ((lines[value] - lines.exact) ** 2).mean() ** 0.5
    return f"{error:.2f}; {lines.exact.between(lines.low, lines.high).mean():.2f}"


if __name__ == "__main__":
    for epsilon, trust in ((3, "secagg"), (1, "secagg"), (3, "local")):
        tables = drawn_tables(epsilon, trust, int(sys.argv[1]) if sys.argv[1:] else 100)
        whole, curves = tables["table_one.csv"], tables["kaplan_meier.csv"]
        everyone, sites = whole[whole.client.isna()], whole[whole.client.notna()]
        cells = [
            summary(everyone.query("statistic == 'percent'")),
            summary(
                tables["table_one_by_outcome.csv"].query("statistic == 'percent' and outcome == 'event'")
            ),
            summary(sites.query("statistic == 'percent'")),
            summary(everyone.query("statistic == 'mean' and variable == 'AGE'")),
            summary(everyone.query("statistic == 'sd' and variable == 'AGE'")),
            summary(curves.query("time > 0"), "risk", 100),
        ]
        print(f"| ε = {epsilon}, {trust} |", " | ".join(cells), "|")
