"""How often each finding on scores reports an effect that is not there, on real trainings of drawn tables.

python benchmarks/finding_rates.py [STUDIES]
"""

import sys
import tempfile
from collections import Counter

import numpy as np
from scipy.special import expit

import fedsim
from fedsim.report.findings.joining import ALL
from fedsim.report.findings.questions import answers
from fedsim.report.runs.scores import scoreboard

ROWS, CLIENTS = 3000, 6
KINDS = {"labels at random": (0, False), "a true model": (1, False), "columns of their own": (1, True)}


def verdicts(seed: int, signal: float, output: str, own_columns: bool) -> dict[str, str]:
    """One study of a logistic truth, with an outcome of about one in ten and clients drawn alike.

    With `own_columns`, each site's outcome follows columns that are 0 at the others, so joining cannot help.
    """
    draws = np.random.default_rng(seed)
    x = draws.normal(size=(ROWS, 4))
    y = draws.random(ROWS) < expit(signal * x @ (0.9, -0.6, 0.4, 0) - 2.4)
    sites = np.arange(ROWS) % CLIENTS
    if own_columns:
        x = np.hstack([x * (sites == site)[:, None] for site in range(CLIENTS)])
    experiment = fedsim.Experiment(
        dataset=fedsim.Arrays(x, y, sites if own_columns else None),
        model="logistic",
        optimizer=fedsim.Optimizer(name="sgd", lr=3, batch_size=None, momentum=0, weight_decay=0),
        clients=CLIENTS,
        rounds=20,
        local_epochs=1,
        central_epochs=20,
        alone=True,
        folds=2,
        patience=None,
        explain=None,
        report=False,
        workers=1,
        seed=seed,
        output=output,
    )
    found = {}
    for each in answers(scoreboard([fedsim.run(experiment)])):
        own = {conclusion.verdict.value for conclusion in each.conclusions if conclusion.subject != ALL}
        found |= {
            f"joining {one.subject}": one.verdict.value for one in each.conclusions if one.subject == ALL
        }
        found[each.question.name] = "+".join(sorted(own - {"undecided"})) or "undecided"
    return found


if __name__ == "__main__":
    studies = int(sys.argv[1]) if sys.argv[1:] else 40
    with tempfile.TemporaryDirectory() as folder:
        for name, (signal, own_columns) in KINDS.items():
            results = [verdicts(seed, signal, folder, own_columns) for seed in range(studies)]
            for question in results[0]:
                print(f"{name}, {question}: {dict(Counter(each[question] for each in results))}", flush=True)
