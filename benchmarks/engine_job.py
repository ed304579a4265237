"""The job on which the engines are compared.

Every client has 20 rows and takes part in every round, with two steps of SGD on a small MLP. The server
averages by FedAvg and scores the test rows. Rounds are timed by a mark that each prints.
"""

import itertools
import re
import tempfile
import time
from pathlib import Path

import numpy as np
from process import command

ROWS, TEST_ROWS, FEATURES, HIDDEN, BATCH, RATE = 20, 5, 20, 32, 10, 0.1
MARKING = "strategy._target_=engine_job.marking_fedavg"


def rows_of(client):
    """Training rows, then test rows."""
    x = np.random.default_rng(client).normal(size=(ROWS + TEST_ROWS, FEATURES)).astype(np.float32)
    return x, (x[:, :5].sum(axis=1) > 0).astype(np.int64)


def pooled(clients):
    x, y = (np.concatenate(parts) for parts in zip(*map(rows_of, range(clients)), strict=True))
    return x, y, np.arange(len(y)) % (ROWS + TEST_ROWS) >= ROWS


def mark():
    print(f"mark {time.perf_counter()}", flush=True)


def round_seconds(printed, rounds):
    """Of each round after the first, which pays for starting up."""
    marks = [float(each) for each in re.findall(r"mark ([\d.]+)", printed)]
    marks = marks[:rounds]  # A table's final model takes as many rounds again.
    if len(marks) != rounds:
        raise RuntimeError(f"{len(marks)} of {rounds} rounds ran:\n{printed}")
    return [end - start for start, end in itertools.pairwise(marks)]


def marking_fedavg(**options):
    from flwr.server.strategy import FedAvg

    class MarkingFedAvg(FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            if failures:
                raise RuntimeError(f"Clients failed: {failures[0]}")
            mark()
            return super().aggregate_fit(server_round, results, failures)

    return MarkingFedAvg(**options)


def with_fedsim(clients, rounds, more):
    """The command that a user would type, on the rows as a table. A fifth of each site's are test rows."""
    import pandas as pd

    x, y, _ = pooled(clients)
    table = pd.DataFrame(x).add_prefix("x").assign(y=y, site=np.arange(len(y)) // (ROWS + TEST_ROWS))
    with tempfile.TemporaryDirectory() as folder:
        table.to_parquet(file := Path(folder, "rows.parquet"))
        return command(
            f"dataset=table dataset.path={file} dataset.target=y dataset.client_column=site folds=1 "
            f"model.hidden=[{HIDDEN}] model.dropout=0 optimizer=sgd optimizer.lr={RATE} "
            f"optimizer.batch_size={BATCH} optimizer.weight_decay=0 rounds={rounds} local_epochs=1 "
            f"central_epochs=0 alone=false explain=none {more}"
        )
