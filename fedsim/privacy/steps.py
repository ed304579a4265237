"""The steps that a privacy plan hands out. plan.py decides which are taken, and with how much noise."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from fedsim.errors import SettingsError, TrainingError
from fedsim.privacy.mechanism import Mechanism
from fedsim.types import ArrayDict, Rows, Scalar, Sender, Transform

_CLIP_RANGE = (1e-4, 1e9)
"""Within it, an adaptive clip neither overflows nor vanishes in float32."""


class BudgetSpent(Exception):
    """A client's refusal to release what its budget does not cover."""


def poisson_schedule(rows: int, batch_size: int | None) -> tuple[float, int]:
    """Return each row's chance to be in a private step's batch, and the steps in an epoch."""
    if batch_size is None or batch_size >= rows:
        return 1.0, 1
    steps = math.ceil(rows / batch_size)
    return 1 / steps, steps


@dataclass(frozen=True)
class PrivateSgd(Mechanism):
    """DP-SGD: each step draws a Poisson batch, clips each example's gradient and noises their sum."""

    batch_size: int | None = None
    most_steps: int | None = None
    """Where a client stops early in its epoch. Its batches keep their rate."""
    filled: np.ndarray | None = field(default=None, compare=False)
    """Where not every record gives a row to the turn: whether each does. The others keep their place."""
    fill: float = 1.0
    """The share of records that are expected to give a row."""

    def batches(self, rows: Rows, generator: np.random.Generator) -> Iterator[tuple[Rows, float]]:
        """Draw an epoch's Poisson batches, each with its expected size to divide by.

        The true size is secret.
        """
        filled = np.ones(len(rows), bool) if self.filled is None else self.filled
        chance, steps = poisson_schedule(len(filled), self.batch_size)
        for _ in range(self.most_steps or steps):
            drawn = np.ones(len(filled), bool) if steps == 1 else generator.random(len(filled)) < chance
            self.count_blanks(drawn & ~filled)
            batch = rows if steps == 1 else rows[np.flatnonzero(drawn[filled])]
            yield batch, chance * len(filled) * self.fill

    def count_blanks(self, blank: np.ndarray) -> None:
        """Count the records that give no row as lying within an adaptive clip, since they add zero."""
        if self.tally is not None:
            self.tally.append(int(blank.sum()))


@dataclass(frozen=True)
class Clip:
    """The transform that clips an update."""

    mechanism: Mechanism

    def __call__(self, update: ArrayDict, sender: Sender) -> ArrayDict:
        return self.mechanism.clipped(update)


@dataclass(frozen=True)
class AddNoise:
    """The transform that adds noise to an update."""

    mechanism: Mechanism

    def __call__(self, update: ArrayDict, sender: Sender) -> ArrayDict:
        return self.mechanism.noised(update, sender.draws("client noise"))


@dataclass(frozen=True)
class RequireWithin:
    """The transform that refuses an unclipped message with a value beyond `limit`.

    SecAgg+ would silently cut that value off.
    """

    limit: float

    def __call__(self, update: ArrayDict, sender: Sender) -> ArrayDict:
        if not all(np.all(np.abs(array) <= self.limit) for array in update.values()):
            raise TrainingError(
                f"Client {sender.client}'s unclipped message in round {sender.round} is too large for secure "
                "aggregation. Lower optimizer.lr, or use privacy.trust=central at ε = inf."
            )
        return update


@dataclass(frozen=True)
class ClipCount:
    """What a client sends beside its message, so that the clip can follow a quantile of the norms.

    Each contribution adds `weight` times the clip if it lay within the clip, and else takes as much away.
    """

    weight: float
    noise: Mechanism

    def __call__(self, sums: int, draws: np.random.Generator) -> np.ndarray:
        """Return the turn's count, with the noise of each of its `sums`, since it is part of each."""
        noise, vote = self.noise, self.weight * self.noise.clip
        assert noise.tally is not None
        votes = np.zeros(sums)
        votes[0] = sum(noise.tally)
        if noise.is_share and noise.grid_sensitivity:  # To scale it after the noise would round each share.
            return replace(noise, grid_sensitivity=2 * vote).noised({"count": vote * votes}, draws)["count"]
        # Whole votes lie on any grid, so the noise of all sums may go on their total.
        on_grid = None if noise.grid_sensitivity is None else 1.0
        in_votes = replace(noise, scale=noise.scale / vote, grid_sensitivity=on_grid)
        return np.array([vote * in_votes.noised({"count": votes}, draws)["count"].sum()], np.float32)


@dataclass(frozen=True)
class FollowQuantile:
    """The server's geometric step of the clip (Andrew et al., 2021), from the clients' `ClipCount`s.

    The counts are of a fixed number of `clients`, or else of the rows that replied, `epochs` times each.
    """

    first: float
    quantile: float
    rate: float
    weight: float
    noise: Mechanism
    clients: float | None
    epochs: int
    fill: float = 1.0

    def __call__(self, clip: float, total: float, rows: int, draws: np.random.Generator) -> float:
        """Return the next round's clip, from the `total` of the clients' counts."""
        [noised] = self.noise.at(clip).noised({"count": np.array([total])}, draws)["count"]
        within = (1 + noised / (self.weight * clip * (self.clients or rows * self.epochs))) / 2
        within = 1 - (1 - within) / self.fill  # Among the records that gave a row: no blank lies beyond.
        return float(np.clip(clip * math.exp(-self.rate * (within - self.quantile)), *_CLIP_RANGE))


@dataclass(frozen=True, kw_only=True)
class ClientSteps:
    """A client's part in a round. The defaults are those of no privacy."""

    sgd: PrivateSgd | None = None
    sends_sum: bool = False
    """One sum over its rows, in place of training."""
    transforms: tuple[Transform, ...] = ()
    nothing_before: str = ""
    """Why no other transform may come before these, where none may."""
    nothing_after: str = ""
    masked: bool = False
    """The message goes through secure aggregation."""
    tells_size: bool = True
    half_weight: int = 0
    """All clients add about as much noise, so one of this many rows asks for half the weight of its size."""
    row_cap: int = 1
    """How many of a group's rows count in full."""
    budgeted: bool = False
    """Turns are limited, and no score, loss or buffer leaves the client."""
    count: ClipCount | None = None

    def at(self, clip: float) -> "ClientSteps":
        """Return the steps for one turn at the server's adaptive clip, with noise in proportion."""
        assert self.count
        if not _CLIP_RANGE[0] <= clip <= _CLIP_RANGE[1]:
            raise BudgetSpent(f"a clip of {clip:g} is out of range")
        tally: list[int] = []
        transforms = tuple(
            replace(transform, mechanism=transform.mechanism.at(clip, tally))
            if isinstance(transform, Clip | AddNoise)
            else transform
            for transform in self.transforms
        )
        count = replace(self.count, noise=self.count.noise.at(clip, tally))
        return replace(self, sgd=self.sgd and self.sgd.at(clip, tally), transforms=transforms, count=count)

    def noised_sums(self, rows: int, epochs: int) -> int:
        """Count the noised sums that one turn makes."""
        if not self.sgd or self.sends_sum:
            return 1
        return epochs * (self.sgd.most_steps or poisson_schedule(rows, self.sgd.batch_size)[1])

    def admit(self, server_round: int, last_round: int, turns_left: int) -> None:
        """Refuse a turn that the budget does not cover."""
        # A second turn in one round would draw the same noise again, which the server could subtract.
        if self.budgeted and (turns_left <= 0 or server_round <= last_round):
            raise BudgetSpent(f"there is no budget for a turn in round {server_round}")

    def admit_scoring(self) -> None:
        """Refuse to send scores under privacy."""
        if self.budgeted:
            raise BudgetSpent("a client's scores would be a release without noise")

    def disclosed(self, statistics: dict[str, Scalar]) -> dict[str, Scalar]:
        """Keep those of a training's statistics, such as its loss, that may leave with the message."""
        return {} if self.budgeted else statistics

    def weight(self, rows: int) -> int:
        """Return the aggregation weight that a client of this size asks for."""
        return math.ceil(rows * rows / (rows + self.half_weight)) if self.tells_size else 1

    def among(self, ordered: tuple[Transform, ...]) -> "ClientSteps":
        """Return these steps with a client's whole list of transforms. Refuse an order that makes ε false."""
        count = len(self.transforms)
        starts = [at for at in range(len(ordered) + 1) if ordered[at : at + count] == self.transforms]
        privacy_steps = sum(isinstance(transform, Clip | AddNoise | RequireWithin) for transform in ordered)
        # A second AddNoise would draw the same noise, and could cancel it.
        if not starts or privacy_steps != count:
            raise SettingsError(
                "Clipping and noise must follow each other once, with no other step between them."
            )
        before, after = ordered[: starts[-1]], ordered[starts[-1] + count :]
        for others, reason in ((before, self.nothing_before), (after, self.nothing_after)):
            if others and reason:
                name = type(others[0]).__name__
                raise SettingsError(f"{name} cannot change a client's message here: {reason}.")
        return replace(self, transforms=ordered)


@dataclass(frozen=True)
class NoisedMean:
    """The noised mean of a round's messages, which is all that the strategy gets to see.

    With `clients`, messages are updates: each is clipped here, and their sum is divided by that fixed number.
    Without, they are sums over rows that are clipped already, and are divided by the number of rows: that of
    the records, times the share that is expected to `fill` a sum.
    """

    mechanism: Mechanism
    clients: float | None = None
    fill: float = 1.0

    def at(self, clip: float | None) -> "NoisedMean":
        """Return this mean at an adaptive clip, if there is one."""
        return self if clip is None else replace(self, mechanism=self.mechanism.at(clip))

    def __call__(
        self, messages: Iterator[ArrayDict], like: ArrayDict, rows: int, draws: np.random.Generator
    ) -> ArrayDict:
        """Sum the messages, add the noise and divide."""
        total = {name: np.zeros(array.shape) for name, array in like.items()}
        for message in messages:
            for name, array in (self.mechanism.clipped(message) if self.clients else message).items():
                total[name] += array
        noised = self.mechanism.noised(total, draws)
        return {name: array / (self.clients or rows * self.fill) for name, array in noised.items()}


@dataclass(frozen=True)
class SecureSum:
    """The terms of a secure sum.

    It may be unmasked only with `least_replies` shares of noise in it, and no value may exceed `limit`.
    """

    least_replies: int
    colluding: int
    limit: float
    clip: float = 1.0
    """The one that `limit` is for."""

    def at(self, clip: float | None) -> "SecureSum":
        """Return these terms with the limit scaled to an adaptive clip, if there is one."""
        return self if clip is None else replace(self, limit=self.limit * clip / self.clip, clip=clip)


@dataclass(frozen=True, kw_only=True)
class ServerSteps:
    """The server's part in a round. The defaults are those of no privacy."""

    secure_sum: SecureSum | None = None
    mean: NoisedMean | None = None
    follow: FollowQuantile | None = None
    hides_cohort: bool = False
    """The strategy is offered all clients, or its state could tell who was drawn."""
    noises_empty_rounds: bool = False
    """Silence would tell that nobody was drawn."""
    gets_statistics: bool = True
    """Clients send their scores and buffers."""


@dataclass(frozen=True)
class Sharing:
    """How the clients of one sum divide its noise among them. By default each adds the whole."""

    known: int | None = None
    """Where they add shares: how many of those an observer may know. The others add up to the whole."""
    unconfirmed: int = 0
    """How many real sites add the whole noise all the same, since they have not confirmed the roster."""

    def parts(self, clients: int) -> int:
        """Count the equal parts of the noise's variance, of which one of so many `clients` adds one."""
        return 1 if self.known is None or self.unconfirmed else max(1, clients - self.known)

    def whole_noises(self, clients: int) -> float:
        """Compute the variance of the noise in the clients' total, as a multiple of the whole noise's."""
        whole = min(self.unconfirmed, clients)
        return whole + (clients - whole) / replace(self, unconfirmed=0).parts(clients)


@dataclass(frozen=True)
class SideRelease:
    """A noised sum over all clients' rows, beside training.

    One of the two mechanisms has the whole noise. A client adds the part of it that `sharing` gives.
    With `standard_size` every client counts as that many rows, which bounds a whole client's effect.
    """

    client_noise: Mechanism
    server_noise: Mechanism
    standard_size: float | None
    sharing: Sharing = Sharing()

    def by_client(self) -> "SideRelease":
        """Return the release in which each client's own sum leaves, with the whole noise."""
        whole = self.server_noise if self.server_noise.scale else self.client_noise
        return SideRelease(whole, Mechanism(whole.name), self.standard_size)

    def at_client(
        self, total: np.ndarray, rows: int, draws: np.random.Generator, clients: int = 1
    ) -> np.ndarray:
        """Scale a client's sum to any standard size, and add its noise as one of so many `clients`."""
        total = np.asarray(total, np.float64)
        if self.standard_size:
            total = total * (self.standard_size / rows)
        return self.client_noise.share(self.sharing.parts(clients)).noised({"sum": total}, draws)["sum"]

    def at_server(self, total: np.ndarray, draws: np.random.Generator) -> np.ndarray:
        """Add the server's noise to the total of the clients' sums."""
        return self.server_noise.noised({"sum": total}, draws)["sum"]

    def noise_sd(self, clients: int) -> float:
        """Compute the SD of the noise in the total over this many clients."""
        of_clients = self.client_noise.noise_sd * math.sqrt(self.sharing.whole_noises(clients))
        return math.hypot(self.server_noise.noise_sd, of_clients)
