"""The frozen, validated description of a run."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from annotated_types import Interval

from fedsim.errors import SettingsError
from fedsim.explain.settings import Explain
from fedsim.keys import AGREED, NOT_YET, Agreed, Decides, Only, Place, check_keys, key
from fedsim.models.settings import Optimizer
from fedsim.privacy.settings import Privacy
from fedsim.settings.plugins import Plugin
from fedsim.settings.protocols import (
    AttackLike,
    CompressorLike,
    DatasetLike,
    HookLike,
    ModelLike,
    OnRoundLike,
    PartitionerLike,
    StrategyLike,
)
from fedsim.validation import (
    AUTO,
    MOST_FOLDS,
    MOST_ROUNDS,
    NonNegativeInt,
    PositiveInt,
    one_of,
    optional,
    path,
)

OWN_CODE = "a site runs only its installed code"
_MADE_UP = "it is a fault that a simulation makes up"
_PER_ROUND = "no score leaves a site during training"
_BY_ITSELF = "each site computes by itself"
_NO_WEIGHTS = "a study file holds no weights"
_ALL, _FEDERATED = Decides.ALL_MODELS, Decides.FEDERATED
_Repeats = Annotated[int, Interval(ge=1, le=MOST_ROUNDS)]
_RepeatsOrZero = Annotated[int, Interval(ge=0, le=MOST_ROUNDS)]
_ShareBelowOne = Annotated[float, Interval(ge=0, lt=1)]
_Finite = Annotated[float, Interval(gt=-math.inf, lt=math.inf)]


def _plugin(name: str, value: Any) -> Any:
    """Take any value: a plug-in is checked when a run starts, since that imports it."""
    return value


def _hooks(name: str, value: Any) -> Any:
    if isinstance(value, str) or not isinstance(value, Sequence | Mapping):
        raise SettingsError(f"{name} must be a list of hooks, or a dict of named ones, not {value!r}.")
    return value


def _device(name: str, value: Any) -> str:
    numbered = isinstance(value, str) and re.fullmatch(r"cuda:(0|[1-9][0-9]*)", value)
    return str(value if numbered else one_of("cpu", "cuda", "auto")(name, value))


def _metric(name: str, value: Any) -> str:
    from fedsim.tasks.metrics import deciding_metric  # It imports SciPy, for which --help need not wait.

    return deciding_metric(name, value)


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """The settings of one study: data, clients, model, training, privacy and explanations.

    It is frozen; `dataclasses.replace` makes a variant. Numbers and choices are checked at once, and the
    plug-ins when a run starts. "auto" takes what suits the data set, the model and the privacy settings, and
    `Run.summary["settings"]` shows what a run took.

    Parameters
    ----------
    dataset : str, Table, Arrays, callable or Plugin, default="breast_cancer"
        A built-in's name, such as "digits" or "mnist"; your own data; or a function that returns them.
    partition : str, callable or Plugin, default="auto"
        How rows go to clients: "uni", "nonuni", "dirichlet", "labels", "shards", "natural", a partitioner of
        Flower Datasets, or your own function of `(labels, splits, sites, clients, generator)` that returns a
        client for each row, or an array of row positions for each client. "auto" is "natural" where the data
        name their sites, else "uni".
    model : str, callable or Plugin, default="auto"
        A built-in's name, such as "mlp", "glm" or "trees", or a class or function that makes a
        `torch.nn.Module` with logits as outputs. It gets those of `input_shape`, `n_features`, `n_classes`
        and `n_outputs` that it names. A module that is already built is refused. For a table, "auto" is
        "near_linear".
    strategy : str, Flower strategy, callable or Plugin, default="flwr.server.strategy.FedAvg"
        The server's rule: an import path, a class or function that makes a strategy, or a strategy object.
        Each training gets a new one, or a copy.
    personal : str or Plugin, default="none"
        How each client also gets a model of its own: `Plugin("finetune", epochs=2)`,
        `Plugin("fedper", layers=1)`, "fedbn" or `Plugin("ditto", strength=0.1)`.
    attack : str, class or Plugin, default="none"
        What some clients do to harm the model: "label_flip", "sign_flip", "noise", or a class of your own.
        `Plugin("sign_flip", share=0.3)` sets their share of the clients, which is otherwise a quarter.
    compression : str, class or Plugin, default="none"
        How clients shrink their updates: `Plugin("topk", share=0.1)`, `Plugin("quantize", bits=8)`, or a
        class of your own. What a message leaves out joins the next, unless `error_feedback=False`.
    hooks : sequence or mapping of str, callable or Plugin, default=()
        Functions of `(model, rows, request, generator)` that run on every client at the end of a round, and
        return a dict of arrays. Their results are in `Run.table("hooks")`, and are outside ε.
    optimizer : Optimizer, default=Optimizer()
        How the weights are stepped.
    privacy : Privacy, default=Privacy()
        Differential privacy for the federated model; none by default.
    explain : Explain or None, default=Explain()
        The SHAP explanations. None turns them off.
    clients : int, default="auto"
        Number of clients.
    participation : float, default="auto"
        Share of the clients in a round, above 0 and at most 1.
    sampling : {"turn", "random"}, default="auto"
        How a round's clients are picked.
    dropout : float, default=0.0
        Share of a round's clients that fail to reply, below 1.
    stragglers : float, default=0.0
        Share of a round's clients that finish only part of their epochs, from 0 to 1.
    rounds : int, default="auto"
        Federated rounds, at most. 0 trains nothing, and scores the model in `start` on all rows.
    local_epochs : int, default="auto"
        Passes over a client's rows in a round.
    central_epochs : int, default="auto"
        Epochs of the central model, which trains on the pooled rows, at most. 0 trains none.
    folds : int, default="auto"
        Stratified folds. 1 is one split: the data set's own, or else a fifth of the rows for testing.
        0 tests no row, and trains only the final model, on all rows.
    split : {"random", "site", "time"}, default="random"
        What a fold tests on: rows drawn at random, sites that it never trained on, or later rows.
    metric : str, default="auto"
        A column of `Run.scores`, such as "auroc" or "rmse": what the report's findings, early stopping and
        the recommended ε go by. For risks "auto" means discrimination and calibration both.
    threshold : float, default=0.5
        The probability from which a row of two classes counts as positive, for accuracy and macro-F1.
    patience : int or None, default="auto"
        Stop after this many rounds without a better `metric`. None runs every round and holds no rows out.
        Privacy turns it off.
    stop_on : {"validation", "test"}, default="validation"
        The rows that `patience` watches. "test" flatters the scores.
    validation : float, default=0.0
        The share of the training rows, below 1, that is held out for validation scores, where `patience`
        holds none out. They are in the history and in `Run.table("validation_scores")`.
    target_score : float or None, default=None
        The report counts the rounds and bytes up to this test score: a value of `metric`, or of accuracy
        where that is "auto".
    on_round : callable, str, Plugin or None, default=None
        Called with each line of the history, as a dict, when its round ends. It changes no result. A class
        is built for each run. It, or a function, gets the run's `folder` if it has an argument of that name.
    balance_classes : bool, default="auto"
        Weight the loss against the classes' sizes.
    alone : bool, default="auto"
        Also train each client by itself. "auto" does so for a `Table`.
    table_one : bool, default="auto"
        Describe the rows in a Table 1, by site and by outcome, and for survival in Kaplan-Meier curves.
        "auto" does so for a `Table`, but not under privacy, where they take a share of ε.
    start : path or None, default=None
        A safetensors file of start weights, such as a run's `models/fold0-MF.safetensors`. Unless you name
        a model, the study trains the built-in network that the run stored beside them. Or a GLM's
        `model.json`, which `rounds=0` scores, and whose formula any other study fits anew.
    warmup : int, default=0
        Epochs of training on synthetic data before the first round.
    seed : int, default=0
        Decides every random draw.
    engine : {"local", "ray"}, default="local"
        Where the clients run: in this process, or on Flower's simulation engine.
    ray_address : str or None, default=None
        HOST:PORT of a Ray cluster, for `engine="ray"`. None starts Ray on this machine.
    device : str, default="cpu"
        "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one.
    fast : bool, default=True
        Use the fast paths where they apply. False takes plain PyTorch.
    report : bool, default=True
        Write `report.html` into the run's folder.
    workers : int or None, default=None
        Cores to use. None takes all. It changes no result.
    output : path, default="outputs"
        The folder that holds the run folders.

    Examples
    --------
    >>> import dataclasses, fedsim
    >>> plain = fedsim.Experiment(dataset="digits", partition="nonuni", clients=5)
    >>> private = dataclasses.replace(plain, privacy=fedsim.Privacy(epsilon=3))
    >>> private.clients, private.rounds, private.privacy.epsilon
    (5, 'auto', 3.0)
    """

    dataset: DatasetLike = key("breast_cancer", Decides.ALL_MODELS, Place.DRAFT, _plugin)
    partition: PartitionerLike = key(
        AUTO, _FEDERATED, Only("natural", "each site has the rows that it has"), _plugin
    )
    model: ModelLike = key(AUTO, Decides.BASELINE, AGREED, _plugin)
    strategy: StrategyLike = key("flwr.server.strategy.FedAvg", _FEDERATED, AGREED, _plugin)
    personal: str | Plugin | None = key("none", _FEDERATED, Only("none", NOT_YET), _plugin)
    attack: AttackLike = key("none", _FEDERATED, Only("none", _MADE_UP), _plugin)
    compression: CompressorLike = key("none", _FEDERATED, Only("none", NOT_YET), _plugin)
    hooks: Sequence[HookLike] | Mapping[str, HookLike] = key((), _FEDERATED, Only((), OWN_CODE), _hooks)
    optimizer: Optimizer = key(Optimizer, Decides.BASELINE, AGREED)
    privacy: Privacy = key(Privacy, _FEDERATED, AGREED)
    explain: Explain | None = key(Explain, _FEDERATED, AGREED)

    clients: PositiveInt = key(AUTO, _FEDERATED, Place.DRAFT)
    participation: Annotated[float, Interval(gt=0, le=1)] = key(AUTO, _FEDERATED, AGREED)
    sampling: str = key(AUTO, _FEDERATED, AGREED, one_of("turn", "random"))
    dropout: _ShareBelowOne = key(0.0, _FEDERATED, Only(0, _MADE_UP))
    stragglers: Annotated[float, Interval(ge=0, le=1)] = key(0.0, _FEDERATED, Only(0, _MADE_UP))
    rounds: _RepeatsOrZero = key(AUTO, _FEDERATED, AGREED)
    local_epochs: _Repeats = key(AUTO, _FEDERATED, AGREED)
    central_epochs: _RepeatsOrZero = key(AUTO, _ALL, Only(0, "it needs the pooled rows"))
    folds: Annotated[int, Interval(ge=0, le=MOST_FOLDS)] = key(AUTO, _ALL, AGREED)
    split: str = key("random", _ALL, Agreed(("random", "site"), NOT_YET), one_of("random", "site", "time"))
    metric: str = key(AUTO, _ALL, AGREED, _metric)
    threshold: Annotated[float, Interval(gt=0, lt=1)] = key(0.5, _ALL, AGREED)
    patience: PositiveInt | None = key(AUTO, _ALL, Only(None, _PER_ROUND))
    stop_on: str = key("validation", _ALL, Only("validation", _PER_ROUND), one_of("validation", "test"))
    validation: _ShareBelowOne = key(0.0, _ALL, Only(0, _PER_ROUND))
    target_score: _Finite | None = key(None, _FEDERATED, Only(None, _PER_ROUND))
    on_round: OnRoundLike | None = key(None, Decides.NOTHING, Only(None, _PER_ROUND), _plugin)
    balance_classes: bool = key(AUTO, Decides.BASELINE, AGREED)
    alone: bool = key(AUTO, _FEDERATED, AGREED)
    table_one: bool = key(AUTO, _FEDERATED, AGREED)
    start: str | os.PathLike[str] | None = key(None, _ALL, Only(None, _NO_WEIGHTS), optional(path))
    warmup: _RepeatsOrZero = key(0, _ALL, AGREED)
    seed: NonNegativeInt = key(0, _ALL, AGREED)

    engine: str = key("local", _FEDERATED, Only("local", _BY_ITSELF), one_of("local", "ray"))
    ray_address: str | None = key(None, Decides.NOTHING, Only(None, _BY_ITSELF), optional(path))
    device: str = key("cpu", _ALL, Only("cpu", "sites compute on the CPU"), _device)
    fast: bool = key(True, _ALL, AGREED)
    report: bool = key(True, Decides.NOTHING, Place.HUB)
    workers: PositiveInt | None = key(None, Decides.NOTHING, Place.HUB)
    output: str | os.PathLike[str] = key("outputs", Decides.NOTHING, Place.HUB, path)

    def __post_init__(self) -> None:
        check_keys(self, "")
        if self.ray_address and self.engine != "ray":
            raise SettingsError("ray_address names a Ray cluster, and needs engine=ray.")


@dataclass(frozen=True, kw_only=True)
class ResolvedExperiment(Experiment):
    """An experiment whose parts are all Plugins, and whose hooks have names."""

    if TYPE_CHECKING:  # To declare them again at run time would drop the keys' facts.
        partition: Plugin
        model: Plugin
        strategy: Plugin
        personal: Plugin
        attack: Plugin
        compression: Plugin
        hooks: Mapping[str, Plugin]
