"""The `optimizer` keys."""

import math
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Interval

from fedsim.keys import AGREED, Decides, check_keys, key
from fedsim.validation import AUTO, PositiveInt, one_of


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """How the weights are stepped, for `Experiment(optimizer=...)`.

    "auto" takes what suits the data set, the model and the privacy settings.

    Parameters
    ----------
    name : {"adam", "adamw", "sgd"}, default="auto"
        The optimizer.
    lr : float, default="auto"
        Learning rate, above 0.
    batch_size : int or None, default="auto"
        Rows of a step. None takes all.
    momentum : float, default="auto"
        SGD's momentum, at least 0 and below 1. It has no effect with Adam.
    weight_decay : float, default="auto"
        L2 penalty, at least 0. For a table's default model, "auto" follows the rows that a model trains on.
        AdamW shrinks the weights by this times the rate in each step instead, and its "auto" is 0.01.
    decay : float, default="auto"
        Each earlier turn of a client multiplies its rate by this. Above 0 and at most 1.
    keep_state : bool, default=True
        A client keeps Adam's moments or SGD's momentum from one of its turns to the next. False gives it a
        fresh optimizer every round, as the usual FedAvg does.

    Examples
    --------
    >>> import fedsim
    >>> full_batch = fedsim.Optimizer(name="sgd", lr=0.1, batch_size=None)
    >>> chosen = fedsim.Experiment(optimizer=full_batch).optimizer
    >>> chosen.lr, chosen.batch_size, chosen.momentum
    (0.1, None, 'auto')
    """

    name: str = key(AUTO, Decides.BASELINE, AGREED, one_of("adam", "adamw", "sgd"))
    lr: Annotated[float, Interval(gt=0, lt=math.inf)] = key(AUTO, Decides.BASELINE, AGREED)
    batch_size: PositiveInt | None = key(AUTO, Decides.BASELINE, AGREED)
    momentum: Annotated[float, Interval(ge=0, lt=1)] = key(AUTO, Decides.BASELINE, AGREED)
    weight_decay: Annotated[float, Interval(ge=0, lt=math.inf)] = key(AUTO, Decides.BASELINE, AGREED)
    decay: Annotated[float, Interval(gt=0, le=1)] = key(AUTO, Decides.BASELINE, AGREED)
    keep_state: bool = key(True, Decides.FEDERATED, AGREED)

    def __post_init__(self) -> None:
        check_keys(self, "optimizer.")
