"""Clean tables are seldom stopped, and a site's own codes or units never change a result in silence."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import rankdata

from fedsim import Table

# Each draws a column for rows whose sites lie `shift` SDs apart.
SHAPES = {
    "age": lambda draws, shift: (60 + 11 * draws.normal(shift)).clip(18, 99).round(),
    "pressure": lambda draws, shift: (130 + 18 * draws.normal(shift)).round(1),
    "score": lambda draws, shift: draws.normal(shift).round(2),
    "balance": lambda draws, shift: (20 + 8 * draws.normal(shift)).round(),
    "marker": lambda draws, shift: draws.lognormal(2 + 0.7 * shift, draws.uniform(0.7, 2)).round(2),
    "platelets": lambda draws, shift: np.exp(5 + 0.7 * draws.normal(shift)).round(),
    "change": lambda draws, shift: (draws.standard_t(2.5, len(shift)) + shift).round(2),
    "bill": lambda draws, shift: (500 * (1 + draws.pareto(1.5, len(shift))) * np.exp(shift / 2)).round(),
    "packs": lambda draws, shift: zero_inflated(draws, shift, draws.gamma(2, 12, len(shift)).round(1)),
    "spent": lambda draws, shift: zero_inflated(draws, shift, draws.lognormal(6, 0.8, len(shift)).round(2)),
    "falls": lambda draws, shift: zero_inflated(draws, shift, draws.poisson(3, len(shift))),
    "visits": lambda draws, shift: draws.negative_binomial(
        1, 1 / (1 + draws.uniform(0.3, 6) * np.exp(shift / 2))
    ),
    "rating": lambda draws, shift: (3 + draws.normal(shift)).clip(1, 5).round(),
    "share": lambda draws, shift: expit(draws.normal(shift)).round(3),
    "treated": lambda draws, shift: (draws.normal(shift) > draws.uniform(0, 1.5)).astype(int),
    "smoker": lambda draws, shift: np.where(draws.normal(shift) > 0.5, "yes", "no"),
    "ward": lambda draws, shift: np.array(list("uvwxyz"))[
        np.digitize(draws.normal(shift), [-2, -1, 0, 1, 2])
    ],
    "seen": lambda draws, shift: np.datetime64("2018-01-01") + (400 * draws.normal(shift)).astype(int),
}


def zero_inflated(draws, shift, values):
    return values * (draws.normal(shift) > draws.uniform(-1, 1.3))


def clean_table(seed):
    """It has any kind of outcome, and up to five sites whose patients differ by up to two SDs."""
    draws = np.random.default_rng(seed)
    rows, count = draws.choice([30, 60, 120, 300, 1000, 3000]), draws.integers(1, 6)
    sites = draws.permutation(np.arange(rows) ** 2 * count // rows**2)
    columns, risk = {}, draws.uniform(-1, 1, count)[sites] - 0.5
    for name in draws.choice(list(SHAPES), draws.integers(2, 9), replace=False):
        values = pd.Series(SHAPES[name](draws, draws.uniform(-1, 1, count)[sites]))
        risk += draws.normal(0, 1.5) * (rankdata(pd.factorize(values, sort=True)[0]) / rows - 0.5)
        columns[str(name)] = values.mask(draws.random(rows) < draws.choice([0, 0, 0.1, 0.4]))
    keys = {"client_column": "site"} if count > 1 else {}
    if (task := draws.integers(4)) == 0:
        times, ends = (
            draws.exponential(500 * np.exp(-risk)),
            draws.uniform(0, draws.uniform(500, 2500, count)[sites]),
        )
        columns |= {"y": np.ceil(np.minimum(times, ends)), "died": (times < ends).astype(int)}
        keys["event"] = "died"
    elif task == 1:
        columns["y"] = np.exp(3 + draws.uniform(0.1, 0.8) * (risk + draws.normal(size=rows))).round(2)
    else:
        columns["y"] = (draws.random(rows) < expit(risk)).astype(int)
    return Table(pd.DataFrame(columns | ({"site": sites} if count > 1 else {})), "y", **keys)


def test_at_most_2_percent_of_clean_tables_are_stopped():
    stopped = {
        seed: questions for seed in range(200) if (questions := clean_table(seed).load(0, None).questions)
    }
    assert len(stopped) <= 4, stopped


CHANGES = {
    "sex 0/1 as 1/2": ("sex", lambda cells: cells + 1),
    "sex in words": ("sex", lambda cells: cells.map({0: "F", 1: "M"})),
    "grades from 0": ("grade", lambda cells: cells - 1),
    "yes and no as 1 and 0": ("smoker", lambda cells: (cells == "yes").astype(int)),
    "yes and no as 1 and 2": ("smoker", lambda cells: 2 - (cells == "yes")),
    "capitals": ("pain", lambda cells: cells.str.upper()),
    "initials": ("pain", lambda cells: cells.str[0]),
    "one other word": ("pain", lambda cells: cells.replace("mild", "slight")),
    "pounds": ("weight", lambda cells: cells * 2.2046),
    "pounds in the cells": ("weight", lambda cells: (cells * 2.2046).map("{:.1f} lb".format)),
    "Fahrenheit": ("temperature", lambda cells: cells * 1.8 + 32),
    "mg/dL": ("crp", lambda cells: cells / 10),
    "cents": ("spent", lambda cells: cells * 100),
    "months": ("days", lambda cells: cells / 30.4375),
    "weeks": ("days", lambda cells: cells / 7),
    "events as 1/2": ("died", lambda cells: cells + 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_one_site_in_its_own_codes_or_units_gives_the_clean_table_or_a_question(change):
    name, changed = CHANGES[change]
    for seed in range(3):
        draws = np.random.default_rng([seed, list(CHANGES).index(change)])
        sites = np.repeat(list("abcd"), draws.integers(80, 300, 4))[: draws.integers(400, 1200)]
        rows = len(sites := sites[pd.Series(sites).groupby(sites).transform("size") >= 80])
        frame = pd.DataFrame(
            {
                "sex": draws.integers(2, size=rows),
                "grade": draws.integers(1, 5, rows),
                "smoker": draws.choice(["yes", "no"], rows, p=[0.3, 0.7]),
                "pain": draws.choice(["absent", "mild", "severe"], rows),
                "weight": draws.normal(76, 14, rows).round(1),
                "temperature": draws.normal(37.4, 0.8, rows).round(1),
                "crp": draws.lognormal(3, 0.9, rows).round(1),
                "spent": draws.lognormal(5, 1, rows).round(2) * (draws.random(rows) < 0.5),
                "days": draws.exponential(400, rows).round() + 1,
                "died": draws.integers(2, size=rows),
                "site": sites,
            }
        )
        at_site = frame.site == draws.choice(frame.site.unique())
        written = frame.assign(**{name: frame[name].astype(object).mask(at_site, changed(frame[name]))})
        keys = {"target": "days", "event": "died", "positive": 1, "client_column": "site"}
        read = Table(written, **keys).load(0, None)
        asked = {question.column for question in read.questions}
        assert asked == {name} or (not asked and read.checksum == Table(frame, **keys).load(0, None).checksum)
