"""The figures of docs/glm.md: how often intervals hold the truth, and what the coefficients cost.

    python benchmarks/glm_paper.py [DRAWS] [NAME ...]

Names choose among the parts in PARTS. The real tables are in FEDSIM_DATA.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import fedsim

DATA = Path(os.environ["FEDSIM_DATA"])
DRAWS = next((int(word) for word in sys.argv[1:] if word.isdecimal()), 200)
FIT_ALONE = {"folds": 0, "explain": None, "alone": False, "table_one": False, "report": False, "workers": 1}


def coverage(name: str, tables: list[pd.DataFrame], term: str, **model: str) -> None:
    """Print how often the interval of a term without an effect holds 0."""
    lines = []
    for seed, frame in enumerate(tables):
        table = fedsim.Table(frame, "died", client_column="site", confirm=list(frame))
        with tempfile.TemporaryDirectory() as output:
            settings = {
                "dataset": table,
                "model": fedsim.Plugin("glm", **model),
                "seed": seed,
                "output": output,
            }
            run = fedsim.run(fedsim.Experiment(**settings, **FIT_ALONE))
            lines.append(run.table("coefficients").set_index(["model", "term"]).loc["MF", term])
    fits = pd.DataFrame(lines)
    held = ((fits.low <= 0) & (fits.high >= 0)).mean()
    print(
        f"{name}: coverage {held:.3f} of {len(fits)}, mean odds ratio {np.exp(fits.estimate.mean()):.2f}",
        flush=True,
    )


def gaps() -> None:
    """A confounder is missing in 30% of the rows, by the treatment and by the outcome."""

    def drawn(seed: int, rows: int = 2000) -> pd.DataFrame:
        draws, site = np.random.default_rng(seed), np.arange(rows) % 4
        severity = draws.normal(0.2 * site, 1)
        treated, died = (draws.random(rows) < expit(1.2 * severity - shift) for shift in (0.3, 1.8))
        missing = draws.random(rows) < expit(-1.5 + 0.6 * treated + 1.1 * died)
        severity = np.where(missing, np.nan, severity)
        return pd.DataFrame({"site": site, "treated": treated, "severity": severity, "died": died})

    coverage("imputed", [drawn(seed) for seed in range(DRAWS)], "treated")


def site_term() -> None:
    """Half of 12 sites teach, which does nothing, and the sites' death rates differ."""

    def drawn(seed: int, rows: int = 2400) -> pd.DataFrame:
        draws, site = np.random.default_rng(seed), np.arange(rows) % 12
        age = draws.normal(size=rows)
        died = draws.random(rows) < expit(-1 + 0.5 * age + draws.normal(0, 0.5, 12)[site])
        return pd.DataFrame({"site": site, "teaching": site % 2, "age": age, "died": died})

    coverage("a site's term", [drawn(seed) for seed in range(DRAWS)], "teaching", site_effect="none")


def small_sites() -> None:
    """100 sites of 6 to 12 rows differ in risk and in severity, whose true log ratio is 1."""
    for target, keys in (("died", {}), ("days", {"event": "event"}), ("years", {"event": "event"})):
        lines, p_values = [], []
        for seed in range(DRAWS):
            draws = np.random.default_rng(seed)
            site = np.repeat(np.arange(100), draws.integers(6, 13, 100))
            level = draws.normal(size=100)[site]
            score = level + (severity := draws.normal(level / 2))
            days, end = draws.exponential(100 * np.exp(-score)), draws.exponential(200, len(site))
            frame = pd.DataFrame({"site": site, "severity": severity, "event": days < end})
            frame = frame.assign(days=np.minimum(days, end), died=draws.random(len(site)) < expit(score))
            if target == "years":  # Five visits, and no other censoring.
                frame = frame.assign(years=np.ceil(days / 30).clip(1, 5), event=days <= 150)
            table = fedsim.Table(frame, target, client_column="site", confirm=list(frame), **keys)
            with tempfile.TemporaryDirectory() as output:
                model = fedsim.Plugin("glm", formula="severity")
                run = fedsim.run(fedsim.Experiment(dataset=table, model=model, output=output, **FIT_ALONE))
                lines.append(run.table("coefficients").set_index(["model", "term"]).loc["MF", "severity"])
                p_values += [run.table("proportional_hazards").p_value.iloc[-1]] if keys else []
        fits = pd.DataFrame(lines)
        held = ((fits.low <= 1) & (fits.high >= 1)).mean()
        alarms = f", hazards called not proportional {np.mean(np.less(p_values, 0.05)):.3f}" if keys else ""
        print(
            f"small sites, {target}: coverage {held:.3f}, mean {fits.estimate.mean():.3f}{alarms}", flush=True
        )


def wide() -> None:
    """The coefficients' time over that of the folds' fits, for 500 columns at four sites."""
    draws = np.random.default_rng(0)
    x = draws.normal(size=(20_000, 500))
    died = draws.random(len(x)) < expit(x[:, :20].sum(axis=1) / 4)
    frame = pd.DataFrame(x).add_prefix("x").assign(died=died, site=np.arange(len(x)) % 4)
    with tempfile.TemporaryDirectory() as output:
        table = fedsim.Table(frame, "died", client_column="site")
        settings = {"model": "glm", "folds": 1, "explain": None, "report": False, "output": output}
        seconds = fedsim.run(fedsim.Experiment(dataset=table, **settings)).summary["timings"]
    fits = sum(seconds[kind] for kind in ("central", "federated", "alone"))
    print(
        f"500 columns: coefficients {seconds['coefficients']:.1f} s, one fold's fits {fits:.1f} s", flush=True
    )


def analyses() -> None:
    """Three whole analyses with the defaults, report and explanations included."""
    lung = {"event": "status", "positive": 2, "client_column": "inst"}
    stroke = "cr(AGE, df=4) + cr(RSBP, df=4) + C(RCONSC, Treatment('F')) * SEX + RATRIAL + STYPE + RXASP"
    studies = {
        "indomethacin": (
            fedsim.Table(DATA / "trials/indo_rct.csv", "outcome", client_column="site"),
            "rx + risk",
        ),
        "stroke": (fedsim.Table(DATA / "stroke/death14.csv", "ID14", client_column="COUNTRY"), stroke),
        "lung": (fedsim.Table(DATA / "trials/ncctg_lung.csv", "time", **lung), "age + sex + ph.ecog"),
    }
    for name, (table, formula) in studies.items():
        with tempfile.TemporaryDirectory() as output:
            started = time.perf_counter()
            fedsim.run(
                fedsim.Experiment(dataset=table, model=fedsim.Plugin("glm", formula=formula), output=output)
            )
            print(f"{name}: {time.perf_counter() - started:.0f} s", flush=True)


PARTS = {part.__name__: part for part in (gaps, site_term, small_sites, wide, analyses)}

if __name__ == "__main__":
    for chosen in [word for word in sys.argv[1:] if not word.isdecimal()] or PARTS:
        PARTS[chosen]()
