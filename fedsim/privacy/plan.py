"""The privacy plan: which steps are taken, with how much noise, and what they cost.

With C the clip, z the noise multiplier and S the sensitivity (2C where a neighbour replaces a row or a
client, and C where it zeroes or removes one):

| unit   | trust   | clipped to C                 | noise of z * S is added                                |
|--------|---------|------------------------------|--------------------------------------------------------|
| record | local   | each example, at each step   | by the client, at each step, before the optimizer      |
| record | central | each example, once a round   | by the server, to the sum of the clients' sums         |
| record | secagg  | each example, once a round   | in shares by the clients                               |
| client | local   | the update, by the client    | by the client                                          |
| client | central | each update, by the server   | by the server, to their sum                            |
| client | secagg  | the update, by the client    | in shares, as for records                              |

Under `local` no client's noise protects another's rows, so each has a z of its own and spends its whole ε.
Under `secagg` a client knows its own share, so the shares that are left without one client's, or without
those of `colluding` clients, add up to the whole. A real site adds a share only if its owner has confirmed
the roster of its peers' keys, and else the whole. It draws its noise on a grid (discrete.py).

Where rows are grouped, the record is the group: each adds at most one row to a sum (groups.py).

With `clip=adaptive` each clipped vector has one more coordinate, +wC if it lay within C and else -wC, which
is summed and noised like the others. Its norm is then at most C * |(1, w)|, and S grows by as much. The next
round's C follows from that noised count alone, so the accounting stays as it is.

In a fold a record either trains or is tested, so the sums over test rows have an ε of their own, and the fold
costs the larger of the two. A sum over all rows is charged to both. That holds only if no value has a part in
the split: a real site draws it from its secret (sites/site/review.py), and a simulation takes it as public.

A GLM trains by sums of several kinds, each with a bound of its own (clients/private_glm.py). One that has the
share s of the budget and is released k times gets z * sqrt(k / s), so all of them compose to one release at
z.

calibration.py finds the z that spends a budget.

Clients and the server take the steps that they are handed. Five guards elsewhere hold what this file assumes:
- flower/refusals.py refuses client rules that tie rows together, or send more than a client's update;
- flower/secagg.py unmasks no sum that holds fewer shares than `SecureSum` asks for, and at real sites
  masks.py lets no masks cancel but in the total of all who are asked;
- training/federate.py gives clients public class weights only, and their records;
- clients/protocol.py makes no more releases than `side` pays for;
- analyses/privacy_spent.py charges secret draws in every round.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import TYPE_CHECKING

from fedsim.errors import SettingsError
from fedsim.privacy.digits import LARGEST_DIGIT, MeanOfDigits, ToDigits
from fedsim.privacy.groups import RowCap
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.settings import ADAPTIVE, Privacy
from fedsim.privacy.steps import (
    AddNoise,
    ClientSteps,
    Clip,
    ClipCount,
    FollowQuantile,
    NoisedMean,
    PrivateSgd,
    RequireWithin,
    SecureSum,
    ServerSteps,
    Sharing,
    SideRelease,
    poisson_schedule,
)
from fedsim.validation import is_auto

if TYPE_CHECKING:
    from fedsim.privacy.accounting import Releases

_FIRST_CLIP = 1.0
_COUNT_WEIGHTS = {"gaussian": 1 / 3, "laplace": 1 / 9}  # A tenth of each step's budget, in squares or not.
_FOLLOWING_RATE = 0.5
_CLIP_JITTER = 0.1
_NOISE_SDS = 10
_UNCLIPPED_NORM = 100.0
_SUM_IS_SEALED = "it is a sum of clipped gradients, and a change would void the bound on one row's effect"
_SHARE_IS_SEALED = "it holds a share of the noise, which must reach the secure sum as it is"


class Over(Enum):
    """The rows of a fold that a sum is over."""

    TRAINING = "training"
    TEST = "test"
    ALL = "all"


@dataclass(frozen=True)
class SideBudget:
    """The noised sums of one kind that a fold makes beside training, as a `SumQuery` describes them."""

    count: int
    share: float
    zeroed: float = 1.0
    words: str = ""
    over: Over = Over.TRAINING


def client_sampling(settings: Privacy, sampling: str) -> str:
    """Choose how a round's clients are drawn.

    Secret Poisson draws amplify only where a trusted server hides whole clients. A row's turn is given away
    by its client's other rows.
    """
    hidden = settings.enabled and settings.unit == "client" and settings.trust == "central"
    return "poisson" if hidden and sampling == "random" else sampling


@dataclass(frozen=True, kw_only=True)
class PrivacyPlan:
    """A study's privacy protocol and noise: it hands out the steps, and counts their ε.

    `client_rate` is below 1 only where clients are drawn by secret Poisson sampling.
    `least_replies` is how many clients' noise shares a secure sum must hold. `side` has the kinds of
    release that are made beside training. A `multiplier` of 0 means no clipping and no noise.
    Where clients differ it is the largest, and `client_multipliers` has each one's, by its `noisy_steps`.
    """

    settings: Privacy
    at_sites: bool = False
    unconfirmed: int = 0
    """Under `secagg`, how many real sites add the whole noise, since they have not confirmed the roster."""
    grouped: bool = False
    local_epochs: int = 1
    batch_size: int | None = None
    client_rate: float = 1.0
    least_replies: int = 1
    side: dict[str, SideBudget] = field(default_factory=dict)
    training_sums: dict[str, SideBudget] = field(default_factory=dict)
    """The Gaussian sums that take the place of rounds. Together they are one release at the `multiplier`."""
    multiplier: float = 0.0
    client_multipliers: dict[tuple[float, int], float] = field(default_factory=dict)
    side_multipliers: dict[str, float] = field(default_factory=dict)
    only_clips: bool = False
    cap: RowCap = field(default_factory=RowCap)
    """One fold's, where rows are grouped. It has no part in ε."""
    count_error: float = 0.0
    """With an adaptive clip, the SD of a round's noised share of contributions that lay within it."""

    @property
    def enabled(self) -> bool:
        return self.settings.enabled

    @property
    def neighbouring(self) -> str:
        """The relation between neighbouring data sets that ε is stated for.

        Only a trusted server can hide that a client is there at all. A zeroed row keeps its place.
        """
        if self.settings.unit == "client":
            return "add-remove" if self.settings.trust == "central" else "replace-one"
        return "zero-out" if self.settings.neighbours == "zero_out" else "replace-one"

    @property
    def replace_one(self) -> bool:
        return self.neighbouring == "replace-one"

    @property
    def by_record(self) -> bool:
        return self.enabled and self.settings.unit == "record"

    @property
    def pooled(self) -> bool:
        """Whether the strategy sees only a noised mean."""
        return self.enabled and self.settings.trust != "local"

    @property
    def side_counts(self) -> dict[str, int]:
        return {kind: budget.count for kind, budget in self.side.items()}

    def paid_for(self, kind: str) -> int:
        """Say how many sums of a kind the budget covers in a fold."""
        budget = (self.side | self.training_sums).get(kind)
        return budget.count if budget else 0

    def _sum_multiplier(self, kind: str) -> float:
        if kind not in self.training_sums:
            return self.side_multipliers.get(kind, 0.0)
        budget = self.training_sums[kind]
        return self.multiplier * math.sqrt(budget.count / budget.share) if self.adds_noise else 0.0

    @property
    def masks_exact_sums(self) -> bool:
        """Whether secure aggregation runs without DP: the server sees the exact total, and there is no ε."""
        return not self.enabled and self.settings.trust == "secagg"

    @property
    def adds_noise(self) -> bool:
        return self.multiplier > 0 and not self.only_clips

    @property
    def known_shares(self) -> int:
        """Under `secagg`, how many clients' shares of the noise an observer may know."""
        return max(1, self.settings.colluding)

    @property
    def sharing(self) -> Sharing:
        """How the clients divide the noise that they add to a sum."""
        return Sharing(self.known_shares, self.unconfirmed) if self.settings.trust == "secagg" else Sharing()

    @property
    def adaptive(self) -> bool:
        return self.settings.clip == ADAPTIVE and self.multiplier > 0

    @property
    def clip(self) -> float:
        """The clipping norm, or an adaptive clip's first value."""
        return _FIRST_CLIP if self.settings.clip == ADAPTIVE else float(self.settings.clip)

    @property
    def count_weight(self) -> float:
        """The weight of the count behind an adaptive clip, as a share of the clip."""
        return _COUNT_WEIGHTS[self.settings.mechanism] if self.adaptive else 0.0

    @property
    def count_cost(self) -> float:
        """How much longer the count behind an adaptive clip makes a clipped vector."""
        weight = self.count_weight
        return 1 + weight if self.settings.mechanism == "laplace" else math.hypot(1, weight)

    @property
    def whole(self) -> Mechanism:
        """The mechanism with the clip and all the noise that a sum must hold."""
        if not self.multiplier:
            return Mechanism(self.settings.mechanism)
        sensitivity = self.clip * self.count_cost * (2 if self.replace_one else 1)
        scale = 0.0 if self.only_clips else self.multiplier * sensitivity
        on_grid = sensitivity if self.at_sites else None
        return Mechanism(self.settings.mechanism, self.clip, scale, grid_sensitivity=on_grid)

    @property
    def _share(self) -> Mechanism:
        """The mechanism with one client's share of the noise."""
        if self.settings.trust == "central":
            return replace(self.whole, scale=0.0)
        return self.whole.share(self.sharing.parts(self.least_replies))

    def for_client(self, rows: int, budget: int) -> "PrivacyPlan":
        """Return the plan of a client with these rows, which may take `budget` turns."""
        multiplier = self.client_multipliers.get(self.noisy_steps(rows, budget), self.multiplier)
        return replace(self, multiplier=multiplier, client_multipliers={})

    def steps(
        self, most_rows: int, expected_replies: float, trains_on_sums: bool = False
    ) -> tuple[ClientSteps, ServerSteps]:
        """Return the client's and the server's steps in one fold's rounds, as this module's table lists them.

        `trains_on_sums` is the model's choice where there is no privacy.
        """
        if self.masks_exact_sums and trains_on_sums:
            return self._masked_sums()
        if not self.enabled:
            mean = NoisedMean(Mechanism("none")) if trains_on_sums else None
            return ClientSteps(sends_sum=trains_on_sums), ServerSteps(mean=mean)
        client, server = self._private_steps(most_rows, expected_replies)
        return (
            self._with_adaptive_clip(client, server, expected_replies) if self.adaptive else (client, server)
        )

    def _masked_sums(self) -> tuple[ClientSteps, ServerSteps]:
        """Return the steps for exact sums through secure aggregation."""
        client = ClientSteps(sends_sum=True, masked=True, tells_size=False)
        secure_sum = SecureSum(self.least_replies, self.settings.colluding, LARGEST_DIGIT)
        if self.at_sites:  # Their masks keep a number whole, where SecAgg+ would round it.
            return client, ServerSteps(secure_sum=secure_sum, mean=NoisedMean(Mechanism("none")))
        server = ServerSteps(secure_sum=secure_sum, mean=MeanOfDigits(Mechanism("none")))
        return replace(client, transforms=(ToDigits(),)), server

    def _private_steps(self, most_rows: int, expected_replies: float) -> tuple[ClientSteps, ServerSteps]:
        """Return the steps that clip and add noise, for the plan's unit and trust."""
        whole, trust = self.whole, self.settings.trust
        # A client's size is a secret when the client is the unit.
        client = ClientSteps(budgeted=True, tells_size=self.by_record, row_cap=self.cap.rows)
        server = ServerSteps(gets_statistics=False)
        sgd = PrivateSgd(**vars(whole), batch_size=self.batch_size, fill=self.cap.fill)
        if trust == "local" and self.by_record:
            half_weight = 0 if is_auto(self.settings.half_weight) else self.settings.half_weight
            return replace(client, sgd=sgd, half_weight=half_weight), server
        if trust == "local":
            return replace(client, transforms=(Clip(whole), AddNoise(whole))), server

        if self.by_record:
            clipping_only = replace(sgd, scale=0.0)
            client = replace(client, sgd=clipping_only, sends_sum=True, nothing_before=_SUM_IS_SEALED)
        server = replace(server, hides_cohort=not self.by_record)
        clients = None if self.by_record else expected_replies
        if trust == "central":
            mean = NoisedMean(whole, clients, self.cap.fill)
            return client, replace(server, mean=mean, noises_empty_rounds=not self.by_record)

        share = self._share
        norm = whole.clip if self.multiplier else _UNCLIPPED_NORM
        limit = norm * (most_rows if self.by_record else 1) + _NOISE_SDS * share.scale
        clipping = () if self.by_record else (Clip(share),)
        transforms = (*clipping, AddNoise(share) if self.multiplier else RequireWithin(limit))
        # A secure sum must be a plain one, so no client tells its size there.
        client = replace(
            client, transforms=transforms, nothing_after=_SHARE_IS_SEALED, masked=True, tells_size=False
        )
        secure_sum = SecureSum(self.least_replies, self.settings.colluding, limit, norm)
        mean = NoisedMean(Mechanism(whole.name), clients, self.cap.fill)
        return client, replace(server, secure_sum=secure_sum, mean=mean)

    def _with_adaptive_clip(
        self, client: ClientSteps, server: ServerSteps, expected_replies: float
    ) -> tuple[ClientSteps, ServerSteps]:
        """Add an adaptive clip's count to the client's steps, and its update to the server's.

        The count gets the noise that the other coordinates get, from whoever adds that.
        """
        whole, weight = self.whole, self.count_weight
        central = self.settings.trust == "central"
        if central and not self.by_record:
            client = replace(client, transforms=(Clip(whole),))  # for the count; the server clips again
        follow = FollowQuantile(
            first=self.clip,
            quantile=self.settings.quantile,
            rate=_CLIP_JITTER / max(self.count_error / self.cap.fill, _CLIP_JITTER / _FOLLOWING_RATE),
            weight=weight,
            noise=whole if central else replace(whole, scale=0.0),
            clients=None if self.by_record else expected_replies,
            epochs=1 if self.pooled else self.local_epochs,
            fill=self.cap.fill,
        )
        return replace(client, count=ClipCount(weight, self._share)), replace(server, follow=follow)

    def side_release(self, kind: str, l2: float, l1: float, mean_rows: float) -> SideRelease:
        """Size the noise of a sum beside training, and say who adds it.

        `l2` and `l1` bound one row's norm, and the change from replacing that row.
        """
        name, standard_size = self.settings.mechanism, None if self.by_record else mean_rows
        sensitivity = (l1 if name == "laplace" else l2) * (standard_size or 1)
        sensitivity *= self._side_change(kind, self.replace_one)
        scale = self._sum_multiplier(kind) * sensitivity
        noise = Mechanism(name, scale=scale, grid_sensitivity=sensitivity if self.at_sites else None)
        none = Mechanism(name)
        if self.settings.trust == "central":
            return SideRelease(none, noise, standard_size)
        return SideRelease(noise, none, standard_size, self.sharing)

    def _side_change(self, kind: str, replaced: bool) -> float:
        """Return a neighbour's effect on a side release, as a share of the bound that its sum declares."""
        zeroed = not replaced and self.neighbouring != "add-remove"
        return (self.side | self.training_sums)[kind].zeroed if zeroed else 1.0

    def noisy_steps(self, rows: int, turns: int) -> tuple[float, int]:
        """Return the sampling rate and the number of noised sums, for a client with these rows and turns."""
        if self.training_sums or not turns:
            return 1.0, min(turns, 1)
        if self.by_record and not self.pooled:
            rate, steps = poisson_schedule(rows, self.batch_size)
            return rate, turns * self.local_epochs * steps
        return self.client_rate, turns

    def noise_in_mean(self, sizes: Sequence[int], turns: int) -> float:
        """Estimate the SD of the noise in the mean of all a training's gradients, as a share of the clip."""
        rate, count = self.noisy_steps(max(sizes), turns)
        whole_noises = 1 if self.pooled else len(sizes)
        return self.whole.noise_sd / self.clip * math.sqrt(whole_noises / count) / (rate * sum(sizes))

    def epsilon(self, rows: int, turns: int, replaced: bool | None = None) -> float:
        """Compute the ε that a client with `rows` training records has spent after `turns`.

        `replaced` asks what the same noise gives for neighbours that replace a row, or that zero it.
        """
        return max(self.epsilons(rows, turns, replaced).values())

    def epsilons(self, rows: int, turns: int, replaced: bool | None = None) -> dict[Over, float]:
        """Compute the ε of a training record, and that of a test record."""
        if not self.adds_noise:
            return dict.fromkeys((Over.TRAINING, Over.TEST), math.inf)
        from fedsim.privacy.accounting import epsilon_spent

        replaced = self.replace_one if replaced is None else replaced
        return {
            part: epsilon_spent(self.settings.mechanism, releases, self.settings.delta, replaced)
            for part, releases in self.releases(rows, turns, replaced).items()
        }

    def releases(self, rows: int, turns: int, replaced: bool) -> "dict[Over, tuple[Releases, ...]]":
        """List the noised sums of a fold that hold a training record, and those that hold a test record."""
        if self.client_multipliers:
            raise ValueError("The clients' noise differs: ask the plan that for_client gives.")
        from fedsim.privacy.accounting import Releases

        (rate, count), planned = self.noisy_steps(rows, turns), self.replace_one

        def ratio(kind: str) -> float:
            """Divide the sensitivity that a sum's noise is sized for by that for these neighbours."""
            return self._side_change(kind, planned) / self._side_change(kind, replaced)

        of_steps = (2 if planned else 1) / (2 if replaced else 1)
        if self.training_sums and replaced != planned:  # Zeroing a row does not halve every sum's change.
            costs = (budget.share / ratio(kind) ** 2 for kind, budget in self.training_sums.items())
            of_steps = sum(costs) ** -0.5
        by_part = {Over.TRAINING: [Releases(self.multiplier * of_steps, count, rate)], Over.TEST: []}
        for kind, multiplier in self.side_multipliers.items():
            for part, releases in by_part.items():
                if self.side[kind].over in (part, Over.ALL):
                    releases.append(Releases(multiplier * ratio(kind), self.side_counts[kind]))
        return {part: tuple(releases) for part, releases in by_part.items()}

    def without_noise(self) -> "PrivacyPlan":
        """Return the same protocol at ε = inf."""
        return replace(self, multiplier=0.0, client_multipliers={}, side_multipliers={})

    def clipping_only(self) -> "PrivacyPlan":
        """Return the same protocol and clip, with no noise in training. It protects nobody."""
        return replace(self, only_clips=True)

    def require_honest_shares(self) -> None:
        """Refuse secure aggregation where a round may have too few honest clients to add the noise."""
        settings = self.settings
        if settings.trust == "secagg" and self.least_replies < 2:
            raise SettingsError(
                f"privacy.trust=secagg hides a client among the others, and a round here may hold only "
                f"{self.least_replies} replies. Raise clients or participation, or lower dropout."
            )
        if settings.trust == "secagg" and self.least_replies <= settings.colluding:
            raise SettingsError(
                f"privacy.colluding={settings.colluding} leaves no honest client to add noise: a round may "
                f"hold only {self.least_replies} replies. Lower privacy.colluding or dropout, or add clients."
            )


WITHOUT_PRIVACY = PrivacyPlan(settings=Privacy(mechanism="none"))
