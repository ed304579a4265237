"""Where a study's work runs and is kept, and how it reaches its clients."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from fedsim.clients.protocol import Clients
from fedsim.federation.flower.grids import Engine
from fedsim.federation.flower.simulation import Simulation
from fedsim.store.checksums import Stamps
from fedsim.store.jobs import Jobs
from fedsim.training.design import Design, Fold, whole_fold
from fedsim.training.encode import EncodedFold, Encodings
from fedsim.training.federate import Federation
from fedsim.training.prepare import prepare_fold
from fedsim.training.simulated import SimulatedClients
from fedsim.types import TEST, TRAIN, VALIDATION, Rows

Trained = TypeVar("Trained")


class Consortium:
    """A study's clients in all folds. These are simulated; a hub's subclass reaches real sites."""

    @contextmanager
    def convened(self, design: Design) -> Iterator[Design]:
        """Connect to the clients for the block, and give the design with their true sizes."""
        yield design

    def clients(self, design: Design, fold: Fold, engine: Engine) -> Clients:
        """Give a fold's clients, for queries."""
        return SimulatedClients.of_fold(design, fold, engine)

    def test_records(self, fold: Fold) -> np.ndarray:
        """Count each client's test rows, or the groups that privacy protects. They are public."""
        tested = fold.by_client(TEST)
        return np.array(
            [len(rows if fold.groups is None else np.unique(fold.groups[rows])) for rows in tested]
        )

    def train_folds(
        self, design: Design, engine: Engine, train: Callable[[Encodings], Trained]
    ) -> Iterator[tuple[Fold, Clients, Encodings, Trained]]:
        """Prepare and `train` each fold, and yield it with its clients, encodings and trainings."""
        return (self.train_fold(design, fold, engine, train) for fold in design.folds)

    def train_fold(
        self, design: Design, fold: Fold, engine: Engine, train: Callable[[Encodings], Trained]
    ) -> tuple[Fold, Clients, Encodings, Trained]:
        """Prepare and `train` one fold."""
        clients = self.clients(design, fold, engine)
        encodings = prepare_fold(design, fold, clients)
        return fold, clients, encodings, train(encodings)

    def whole_fold(self, design: Design) -> Fold:
        """Give the fold in which every row trains."""
        return whole_fold(design)

    def announce(self, encoded: EncodedFold) -> None:
        """Tell the clients how a fold's model encodes its rows. Simulated ones know."""

    def connect(
        self, federation: Federation, engine: Engine, hooks: Mapping[str, object]
    ) -> tuple[Simulation, list[Rows] | None]:
        """Connect a server to its clients. A simulation also gives the validation and test rows."""
        encoded, fold = federation.encoded, federation.encoded.fold
        parts = [*fold.by_client(TRAIN), fold.positions(VALIDATION), fold.positions(TEST)]
        *clients, validation, test = encoded.rows(parts, federation.program.model)
        return federation.simulated(engine, clients, hooks), [validation, test]


@dataclass(frozen=True)
class Workspace:
    """Where a study's work runs and is kept. Studies that have an id in common share those models."""

    jobs: Jobs
    engine: Engine
    central_id: str = ""
    controls_id: str = ""
    earlier_files: Stamps = field(default_factory=dict)
    """What lay in the run's folder at the start, such as a user's notes. Any other file gets a checksum."""
    consortium: Consortium = field(default_factory=Consortium)
