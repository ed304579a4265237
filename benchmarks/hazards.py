"""The hazard ratios of docs/outcomes.md: against lifelines' Cox, and how often their check rejects.

    python benchmarks/hazards.py [DRAWS]

It needs the real tables in FEDSIM_DATA.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from lifelines import CoxPHFitter

import fedsim

REAL = {
    "trials/ncctg_lung.csv": ("time", "status", 2, "inst", ["age", "sex", "ph.ecog"]),
    "stroke/survival.csv": ("TD", "DIED", 1, "COUNTRY", ["AGE", "RSBP", "RDELAY", "SEX", "RCONSC", "STYPE"]),
}


def fitted(table: fedsim.Table, name: str, missing: str = "auto") -> pd.DataFrame:
    """Fit the final model, and give one of its tables."""
    settings = {"folds": 0, "alone": False, "explain": None, "table_one": False, "report": False}
    model = fedsim.Plugin("glm", missing=missing)
    with tempfile.TemporaryDirectory() as output:
        return fedsim.run(fedsim.Experiment(dataset=table, model=model, output=output, **settings)).table(
            name
        )


def distance_from_cox(file: str) -> float:
    """Give a log hazard ratio's largest distance from Cox's, in standard errors. Both adjust for site."""
    time, event, positive, site, columns = REAL[file]
    frame = pd.read_csv(
        Path(os.environ["FEDSIM_DATA"]) / file, usecols=[time, event, site, *columns]
    ).dropna()
    frame[event] = frame[event] == positive
    frame = frame[frame[event].groupby(frame[site]).transform("any")]
    lines = fitted(fedsim.Table(frame, time, event=event, client_column=site), "coefficients", "complete")
    ours = lines.query("model == 'MF'").set_index("term").estimate
    rows = pd.get_dummies(frame.drop(columns=site), prefix_sep="=", dtype=float)
    terms = [name for name in rows if name in ours.index]
    rows = rows[[time, event, *terms]].join(pd.get_dummies(frame[site], drop_first=True, prefix="at"))
    cox = CoxPHFitter().fit(rows, time, event)
    return float(((ours - cox.params_) / cox.standard_errors_)[terms].abs().max())


def drawn(rows: int, seed: int, fading: bool = False, gaps: bool = False) -> fedsim.Table:
    """Draw three sites with a falling hazard. A `fading` treatment's hazard ratio goes from 0.4 to 1."""
    draws = np.random.default_rng(seed)
    age, treated, site = draws.normal(60, 10, rows).round(), draws.integers(0, 2, rows), np.arange(rows) % 3
    total = draws.exponential(np.exp(-0.06 * (age - 60) - 0.3 * site))
    ratio, turn = np.where(treated, 0.4, 1), 0.5 if fading else 1e9
    times = np.where(total < ratio * turn, total / ratio, total + (1 - ratio) * turn) ** 2
    ends = draws.uniform(0, 3, rows)
    if gaps:
        age[draws.random(rows) < np.where(times < ends, 0.4, 0.2)] = np.nan
    columns = {"site": site, "age": age, "treated": treated, "years": np.minimum(times, ends)}
    return fedsim.Table(
        pd.DataFrame(columns | {"died": times < ends}), "years", event="died", client_column="site"
    )


if __name__ == "__main__":
    draws = int(sys.argv[1]) if sys.argv[1:] else 80
    for file in REAL:
        print(f"{file}: {distance_from_cox(file):.3f} standard errors from Cox")
    cases = {
        "no change": (1000,),
        "no change, 20,000 rows": (20_000,),
        "fading": (1000, True),
        "gaps": (1000, False, True),
    }
    for name, (rows, *options) in cases.items():
        count = draws if name == "no change" else draws // 4
        tests = pd.concat(
            fitted(drawn(rows, seed, *options), "proportional_hazards") for seed in range(count)
        )
        overall = tests.query("variable == '(all)'")
        print(f"{name}: rejected in {(overall.p_value < 0.05).sum()} of {count}")
