"""What one client holds: its rows, and its source of randomness."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import pandas as pd

from fedsim.data.dataset import Encoder
from fedsim.data.encoding.table_fitting import TablePreparation
from fedsim.models.family import Model
from fedsim.privacy.groups import Records
from fedsim.runtime.seeds import Seed, generator
from fedsim.tasks.task import Task
from fedsim.types import Rows


@dataclass(frozen=True)
class LocalData:
    """One client's rows in one fold. Before there is an encoder, their `x` are the raw rows.

    All its batches and noise come from `secret`: a key, or the seed where no guarantee rests on them.
    `records` are set where record-level privacy protects something else than exactly the training rows.
    """

    client: int
    fold: int
    secret: Seed
    train: Rows
    test: Rows
    records: Records | None = None
    task: Task | None = None
    table: TablePreparation | None = None
    spellings: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By column, each category's key and how the client's table spells it."""
    groups: np.ndarray | None = None
    """Each training row's, where rows are grouped."""
    model: Model | None = None
    encoder: Encoder | None = None
    subgroups: Mapping[str, pd.Series] = field(default_factory=dict)
    """By column, each training row's subgroup, indexed by the row's id."""
    least: int = 1
    """The fewest rows, or groups, behind a count or a name that leaves it without noise."""
    least_summed: int = 1
    """The fewest behind a cell of a table that leaves it without noise: 1 where small groups are allowed."""

    @property
    def size(self) -> int:
        """The number of its training records, which is public."""
        return len(self.train) if self.records is None else self.records.count

    @property
    def frame(self) -> pd.DataFrame:
        """A table's raw training rows."""
        return cast(pd.DataFrame, self.train.x)

    def draws(self, purpose: str, *steps: int) -> np.random.Generator:
        """Make the generator for one purpose, in one round or epoch."""
        return generator(self.secret, purpose, self.fold, *steps, self.client)

    def bounded_rows(self, purpose: str, server_round: int, cap: int = 1) -> tuple[Rows, np.ndarray | None]:
        """Draw the training rows behind one release or turn: at most one of each record.

        Where it has `records`, it also tells whether each gave a row.
        """
        if self.records is None:
            return self.train, None
        positions, filled = self.records.draw(self.draws(f"rows of {purpose}", server_round), cap)
        return self.train[positions], filled

    def epochs(self, first: int, count: int) -> list[np.random.Generator]:
        """Make a generator for each of `count` epochs from `first`.

        They are keyed by the epoch, not the round: a single client then draws just what central training
        draws.
        """
        return [self.draws("epoch", epoch) for epoch in range(first, first + count)]
