"""Write the tutorials' tables. The rows are drawn from formulas, and describe nobody."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

HOSPITALS = {
    "Synthetic North": (400, 58),
    "Synthetic South": (250, 64),
    "Synthetic East": (150, 52),
    "Synthetic West": (60, 68),
}
ROWS_AT_A_SITE = 2500


def patients(hospital: str, rows: int, mean_age: float, draws: np.random.Generator) -> pd.DataFrame:
    age = draws.normal(mean_age, 11, rows).clip(18, 95).round()
    smoker = draws.random(rows) < 0.3
    pressure = (100 + 0.5 * age + draws.normal(0, 15, rows)).round()
    glucose = draws.lognormal(np.log(5.8), 0.22, rows).round(1)
    pain = draws.choice(["absent", "on exertion", "at rest"], rows, p=[0.5, 0.3, 0.2])
    risk = 0.07 * (age - 60) + 0.04 * (pressure - 130) + 0.6 * (glucose - 6) + 1.3 * smoker - 1.9
    risk += 1.3 * (pain == "on exertion") + 2.6 * (pain == "at rest")
    return pd.DataFrame(
        {
            "hospital": hospital,
            "age": age.astype(int),
            "sex": draws.choice(["female", "male"], rows),
            "smoker": np.where(smoker, "yes", "no"),
            "systolic_pressure": pressure.astype(int),
            "glucose": np.where(draws.random(rows) < 0.08, np.nan, glucose),
            "bmi": draws.normal(27, 4, rows).round(1),
            "chest_pain": pain,
            "outcome": (draws.logistic(size=rows) < risk).astype(int),
        }
    )


def write_pooled_table(draws: np.random.Generator) -> None:
    table = pd.concat([patients(name, *about, draws) for name, about in HOSPITALS.items()])
    table.to_csv(Path(__file__).with_name("synthetic_patients.csv"), index=False, lineterminator="\n")


def write_site_files(folder: Path, draws: np.random.Generator) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, (_, mean_age) in HOSPITALS.items():
        file = folder / f"{name.removeprefix('Synthetic ').lower()}.csv"
        table = patients(name, ROWS_AT_A_SITE, mean_age, draws).drop(columns="hospital")
        table.to_csv(file, index=False, lineterminator="\n")
        print(f"Wrote {file}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write synthetic_patients.csv, or one file for each site.")
    sites_help = f"write four files of {ROWS_AT_A_SITE:,} rows into this folder"
    parser.add_argument("--sites", type=Path, metavar="FOLDER", help=sites_help)
    arguments = parser.parse_args()
    if arguments.sites:
        write_site_files(arguments.sites, np.random.default_rng(0))
    else:
        write_pooled_table(np.random.default_rng(0))
