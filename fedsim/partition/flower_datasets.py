"""Flower Datasets' partitioners. They work in memory, and send nothing anywhere."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fedsim.errors import SettingsError, suggestion
from fedsim.partition.counts import follow_training
from fedsim.types import TRAIN

if TYPE_CHECKING:
    import pandas as pd

_ROW = "fedsim row"


def is_flower_partitioner(target: object) -> bool:
    return hasattr(target, "load_partition")


def named_clients(target: object, arguments: Mapping[str, Any]) -> int | None:
    """Give the number of clients that a Flower partitioner was told to make, if any.

    Its own property would first partition a data set.
    """
    given = arguments.get("num_partitions") or getattr(target, "_num_partitions", None)
    return given if isinstance(given, int) and given > 0 else None


@dataclass(frozen=True)
class FlowerPartitioner:
    """A partitioner of Flower Datasets, behind fedsim's interface.

    `make` gives a new partitioner, and is offered `num_partitions`, `partition_by` and `seed`.

    The partitioner sees the training rows in random order, as `FederatedDataset` would show them, with the
    columns "label" and "site", and those of `table`. A training row that it leaves out gets the client -1.
    """

    name: str
    make: Callable[..., Any]
    table: "pd.DataFrame | None" = None

    def __call__(
        self,
        labels: np.ndarray,
        splits: np.ndarray,
        sites: np.ndarray | None,
        clients: int,
        generator: np.random.Generator,
    ) -> np.ndarray:
        """Partition the training rows with Flower's partitioner, and the held-out rows likewise."""
        columns = {} if self.table is None else dict(self.table.items())
        columns |= {"label": labels} | ({} if sites is None else {"site": sites})
        rows = generator.permutation(np.flatnonzero(splits == TRAIN))
        try:
            seed = int(generator.integers(2**31))
            partitioner = self.make(num_partitions=clients, partition_by="label", seed=seed)
            by = vars(partitioner).get("_partition_by", "label")
            if by not in columns:
                raise SettingsError(
                    f"The partition {self.name} cannot go by '{by}'. The target is called 'label' here, and "
                    f"a row's site 'site'. {suggestion(by, columns)}"
                )
            shown = {name: np.asarray(columns[name])[rows] for name in {by, "label", "site"} & columns.keys()}
            parts = self._parts(partitioner, shown | {_ROW: rows}, clients)
        except (ValueError, TypeError) as error:
            raise SettingsError(f"The partition {self.name} failed: {error}") from error
        taken = np.concatenate(parts)
        if len(np.unique(taken)) < len(taken):
            raise SettingsError(f"The partition {self.name} gives a row to several clients. Choose another.")
        owners = np.full(len(labels), -1)
        owners[taken] = np.repeat(np.arange(clients), [len(part) for part in parts])
        return follow_training(owners, _like_training(columns[by], rows), splits, clients, generator)

    def _parts(self, partitioner: Any, columns: dict[str, np.ndarray], clients: int) -> list[np.ndarray]:
        """Run the partitioner, and give each client's row positions."""
        from datasets import Dataset

        if "Vertical" in type(partitioner).__name__:
            raise SettingsError(
                f"The partition {self.name} shares out columns, and fedsim's clients hold whole rows. Choose "
                "a partitioner of rows."
            )
        partitioner.dataset = Dataset.from_dict(columns)
        if (count := partitioner.num_partitions) != clients:
            raise SettingsError(
                f"The partition {self.name} makes {count} clients, and clients={clients}. "
                f"Use clients={count}."
            )
        return [np.array(partitioner.load_partition(client)[_ROW][:], np.int64) for client in range(clients)]


def _like_training(column: Any, rows: np.ndarray) -> np.ndarray:
    """Code a column by the training rows' values. Any other value takes the next larger one's code."""
    import pandas as pd

    codes = pd.factorize(column, sort=True, use_na_sentinel=False)[0]
    known = np.unique(codes[rows])
    return np.minimum(np.searchsorted(known, codes), len(known) - 1)
