"""Where rows are grouped, the ε that is asked for is the patient's."""

import math

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim import Optimizer, Privacy
from fedsim.privacy.groups import Records, choose_cap
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.steps import PrivateSgd
from fedsim.report.headline import headline


def visits(frequent=0, patients=400):
    """One visit for each patient, and 150 more for the `frequent` first ones."""
    draws = np.random.default_rng(0)
    table = pd.DataFrame({"age": draws.normal(60, 9, patients), "patient": np.arange(patients)})
    table["ill"] = table.age + draws.normal(0, 4, patients) > 60
    return pd.concat([table, *[table[:frequent]] * 150], ignore_index=True)


def grouped(table):
    return fedsim.Table(table, target="ill", group_column="patient")


@pytest.mark.parametrize(
    ("cap", "chances"), [(1, [1 / 3, 1 / 2, 1]), (2, [1 / 3, 1 / 2, 1 / 2]), (4, [1 / 4] * 3)]
)
def test_a_draw_takes_at_most_one_row_of_a_record_and_each_as_often_up_to_the_cap(cap, chances):
    records, draws, times = Records(np.array([3, 0, 3, 2, 3, 0]), 5), np.random.default_rng(0), np.zeros(6)
    for _ in range(4000):
        rows, filled = records.draw(draws, cap)
        assert records.of_rows[rows].tolist() == np.flatnonzero(filled).tolist()
        times[rows] += 1
    np.testing.assert_allclose(times / 4000, np.array(chances)[[0, 1, 0, 2, 0, 1]], atol=0.03)


def test_the_cap_rises_as_the_noise_falls_and_ignores_what_noise_alone_could_show():
    histogram = np.zeros(17)
    histogram[[1, 4]] = 3000, 1000
    assert choose_cap(histogram, 10, 1e-5) == (4, 7000 / 4000 / 4)
    assert choose_cap(histogram, 10, 1e-2) == choose_cap(histogram, 400, 1e-5) == (1, 1)
    assert choose_cap(histogram, 2000, 1e-5) == (1, 1)


@pytest.mark.parametrize("privacy", [{}, {"trust": "central"}, {"trust": "central", "clip": "adaptive"}])
def test_with_many_patients_the_risks_are_those_of_the_rows(study, privacy):
    """A fifth of the patients have four visits, and three times the risk: 20% by row, and 14% by patient."""
    draws, frequent = np.random.default_rng(0), np.arange(20_000) % 5 == 0
    patient = np.repeat(np.arange(20_000), np.where(frequent, 4, 1))
    table = pd.DataFrame({"age": draws.normal(60, 9, len(patient)), "patient": patient})
    table["ill"] = draws.random(len(table)) < np.where(frequent[patient], 0.3, 0.1)
    table = table.join(pd.DataFrame(draws.normal(size=(len(table), 9))).add_prefix("x"))
    by_patient, by_row = (
        study(dataset=each, privacy=Privacy(epsilon=5, **privacy), rounds="auto", alone=False)
        for each in (grouped(table), fedsim.Table(table, target="ill", drop="patient", confirm="patient"))
    )
    assert by_patient.scores.mean_predicted.item() == pytest.approx(
        by_row.scores.mean_predicted.item(), abs=0.01
    )
    assert by_patient.scores.mean_predicted.item() > 0.175


@pytest.mark.parametrize("privacy", [{}, {"trust": "central"}, {"trust": "secagg", "clip": "adaptive"}])
def test_no_sum_holds_two_rows_of_one_patient(study, monkeypatch, privacy):
    table, sizes, factors = visits(frequent=3), [], Mechanism.factors

    def clipping(mechanism, norms):
        sizes.append(norms.size) if isinstance(mechanism, PrivateSgd) else None
        return factors(mechanism, norms)

    monkeypatch.setattr(Mechanism, "factors", clipping)
    run = study(dataset=grouped(table), privacy=Privacy(epsilon=3, **privacy), alone=False)
    patients = run.table("assignments").query("split == 'train'").group.nunique()
    assert sum(sizes) == 3 * patients == 3 * sum(entry["rows"] for entry in run.privacy["ledger"])
    assert run.privacy["group"] == {"rows": 151, "epsilon": run.privacy["epsilon_spent"], "delta": 1e-5}
    assert 2.9 < run.privacy["epsilon_spent"] <= 3


def test_a_patient_is_in_a_batch_at_most_once_and_in_a_histogram_once(study, monkeypatch):
    table, drawn, totals = visits(frequent=3), [], []
    batches, noised = PrivateSgd.batches, Mechanism.noised

    def batching(*given):
        for batch, divisor in batches(*given):
            drawn.append(table.patient[batch.ids])
            yield batch, divisor

    monkeypatch.setattr(PrivateSgd, "batches", batching)
    monkeypatch.setattr(Mechanism, "noised", lambda *given: totals.append(given[1]) or noised(*given))
    run = study(
        dataset=grouped(table), optimizer=Optimizer(batch_size=20), privacy=Privacy(epsilon=3), clients=1
    )
    assert all(each.is_unique for each in drawn) and np.mean(list(map(len, drawn))) == pytest.approx(
        20, abs=2
    )
    assert totals[0]["sum"].sum() == run.privacy["ledger"][0]["rows"] == 320


def test_a_few_frequent_visitors_do_not_set_the_noise_for_all(study):
    plain, with_visitors = (
        study(dataset=grouped(visits(each)), privacy=Privacy(epsilon=3), rounds=20, alone=False)
        for each in (0, 3)
    )
    assert with_visitors.privacy["noise_multiplier"] == pytest.approx(plain.privacy["noise_multiplier"])
    new = visits(patients=2000)
    right = [np.mean((run.predict(new)[:, 1] > 0.5) == new.ill) for run in (plain, with_visitors)]
    assert min(right) > 0.8


def test_the_first_sentences_say_whom_epsilon_protects_and_the_audit_agrees(study):
    run = study(dataset=grouped(visits(3)), privacy=Privacy(epsilon=1, audit=True), alone=False)
    zero_out = math.ceil(run.privacy["epsilon_zero_out"] * 1e4) / 1e4
    assert "any one group, such as a patient with all their rows: ε = 1 " in headline(run)
    assert f"({zero_out} by most papers' zero-out definition)" in headline(run)
    assert run.privacy["audit"]["fit"]["epsilon_low"] <= 1 <= run.privacy["audit"]["fit"]["epsilon_high"]
