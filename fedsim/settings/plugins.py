"""Named parts of an experiment, built in or the user's own, which are imported only when needed."""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedsim.errors import SettingsError, suggestion
from fedsim.validation import is_auto

BUILT_IN = {
    "dataset": {
        "breast_cancer": "fedsim.data.builtin.embedded.BreastCancer",
        "digits": "fedsim.data.builtin.embedded.Digits",
        "ehms": "fedsim.data.builtin.ehms.Ehms",
        "mnist": "fedsim.data.builtin.mnist.Mnist",
        "fashion_mnist": "fedsim.data.builtin.mnist.FashionMnist",
        "femnist": "fedsim.data.builtin.femnist.Femnist",
        "table": "fedsim.data.table.Table",
    },
    "partition": {
        "uni": "fedsim.partition.built_in.Uni",
        "nonuni": "fedsim.partition.nonuni.NonUni",
        "shards": "fedsim.partition.built_in.Shards",
        "dirichlet": "fedsim.partition.built_in.Dirichlet",
        "labels": "fedsim.partition.built_in.Labels",
        "natural": "fedsim.partition.built_in.Natural",
    },
    "attack": {
        "none": "builtins.object",
        "label_flip": "fedsim.federation.attacks.LabelFlip",
        "sign_flip": "fedsim.federation.attacks.SignFlip",
        "noise": "fedsim.federation.attacks.Noise",
    },
    "personal": {
        "none": "builtins.object",
        "finetune": "fedsim.federation.personal.Finetune",
        "fedper": "fedsim.federation.personal.FedPer",
        "fedbn": "fedsim.federation.personal.FedBN",
        "ditto": "fedsim.federation.personal.Ditto",
    },
    "compression": {
        "none": "builtins.object",
        "topk": "fedsim.federation.transforms.TopK",
        "quantize": "fedsim.federation.transforms.Quantize",
    },
    "model": {
        "near_linear": "fedsim.models.neural.architectures.mlp.near_linear",
        "mlp": "fedsim.models.neural.architectures.mlp.mlp",
        "ehms_mlp": "fedsim.models.neural.architectures.mlp.ehms_mlp",
        "logistic": "fedsim.models.neural.architectures.mlp.logistic",
        "centred_logistic": "fedsim.models.neural.architectures.mlp.logistic",
        "glm": "fedsim.models.glm.family.Glm",
        "trees": "fedsim.models.trees.family.Trees",
        "stumps": "fedsim.models.trees.family.Stumps",
        "mnist_cnn": "fedsim.models.neural.architectures.cnn.mnist_cnn",
        "femnist_cnn": "fedsim.models.neural.architectures.cnn.femnist_cnn",
        "lenet": "fedsim.models.neural.architectures.cnn.lenet",
        "tanh_cnn": "fedsim.models.neural.architectures.cnn.tanh_cnn",
        "scattering": "fedsim.models.neural.architectures.scattering.scattering",
        "whitened": "fedsim.models.neural.architectures.whitened.whitened",
    },
}


class Plugin:
    """A part of an experiment, such as a model, a strategy or an attack, with the arguments to build it.

    Nothing is imported or built until a run needs it.

    Parameters
    ----------
    target : str or callable
        A built-in's name, such as "nonuni"; an import path, such as "my_file.MyClass", for which the working
        folder is searched too; or the class or function itself.
    **arguments : object
        Keyword arguments for the target. When a class is built or a factory called, an argument that is a
        `Plugin` is built first, such as the strategy inside a wrapper.

    Examples
    --------
    >>> import fedsim
    >>> experiment = fedsim.Experiment(
    ...     partition=fedsim.Plugin("nonuni", alpha_class=0.3),
    ...     strategy=fedsim.Plugin("flwr.server.strategy.FedProx", proximal_mu=0.1),
    ... )
    >>> experiment.partition
    Plugin('nonuni', alpha_class=0.3)
    """

    def __init__(self, target: Any, /, **arguments: Any) -> None:
        while isinstance(target, functools.partial) and not target.args:
            target, arguments = target.func, {**target.keywords, **arguments}
        self.target = target
        self.arguments: Mapping[str, Any] = arguments

    @classmethod
    def of(cls, part: Any) -> "Plugin":
        return part if isinstance(part, Plugin) else cls(part)

    @property
    def name(self) -> str:
        if isinstance(self.target, str):
            return self.target.rpartition(".")[2]
        return str(getattr(self.target, "__name__", type(self.target).__name__))

    @property
    def given_arguments(self) -> dict[str, Any]:
        """The arguments that are not "auto"."""
        return {key: value for key, value in self.arguments.items() if not is_auto(value)}

    def is_built_in(self, group: str) -> bool:
        return isinstance(self.target, str) and self.target in BUILT_IN.get(group, {})

    def find(self, group: str) -> None:
        """Refuse a target whose package does not exist, without importing one that does."""
        if isinstance(self.target, str) and not is_auto(self.target) and not self.is_built_in(group):
            package = self.target.partition(".")[0]
            with _working_folder_on_path():
                is_path = "." in self.target and package.isidentifier()
                exists = is_path and (package in sys.modules or importlib.util.find_spec(package))
            if not exists:
                self.load(group)

    def load(self, group: str) -> Any:
        """Import the target if it is a name, and return it."""
        if not isinstance(self.target, str):
            return self.target
        return _import(BUILT_IN.get(group, {}).get(self.target, self.target), group)

    def call(self, group: str, **offered: Any) -> Any:
        """Call the target with its arguments, and with those of `offered` that it names."""
        arguments = self.checked_arguments(group, **offered)
        return self.load(group)(**{key: _built(value, group, offered) for key, value in arguments.items()})

    def checked_arguments(self, group: str, **offered: Any) -> dict[str, Any]:
        """Check and return the target's arguments, with those of `offered` that it names."""
        target = self.load(group)
        if not callable(target):
            raise SettingsError(f"The {group} {self.name} must be a class or a function that makes one.")
        named = keywords(target)
        arguments = {**{key: value for key, value in offered.items() if key in named}, **self.arguments}
        if not _takes_any_keyword(inspect.signature(target).parameters):
            for key in arguments.keys() - named:
                hint = suggestion(key, sorted(named)) if named else "It takes none."
                raise SettingsError(f"The {group} {self.name} has no argument '{key}'. {hint}")
        try:
            inspect.signature(target).bind(**arguments)
        except TypeError as error:
            hint = f" fedsim fills in these, by name: {', '.join(offered)}." if offered else ""
            raise SettingsError(
                f"The {group} {self.name} cannot be built: {error}. Give it with +{group}.NAME=VALUE.{hint}"
            ) from None
        return arguments

    def instance(self, group: str, **offered: Any) -> Any:
        """Return an object that is ready to use: build a class, or bind a function's arguments."""
        target = self.load(group)
        if inspect.isclass(target):
            return self.call(group, **offered)
        return functools.partial(target, **self.arguments) if self.arguments else target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plugin) and (self.target, self.arguments) == (other.target, other.arguments)

    def __repr__(self) -> str:
        arguments = "".join(f", {key}={value!r}" for key, value in self.arguments.items())
        return f"Plugin({self.target!r}{arguments})"


def _built(argument: Any, group: str, offered: Mapping[str, Any]) -> Any:
    """Build an argument that is itself a Plugin, such as the strategy inside a wrapper."""
    if isinstance(argument, list) and any(isinstance(item, Plugin) for item in argument):
        return [_built(item, group, offered) for item in argument]
    if not isinstance(argument, Plugin):
        return argument
    # A model's inner parts have other shapes than the whole.
    return argument.instance(group, **(offered if group == "strategy" else {}))


def _signatures(target: Callable[..., Any]) -> list[Mapping[str, inspect.Parameter]]:
    """List the target's parameters, then those of each base class that its **kwargs reach."""
    signatures: list[Mapping[str, inspect.Parameter]] = [inspect.signature(target).parameters]
    if inspect.isclass(target):
        for base in target.__mro__[1:-1]:
            if _takes_any_keyword(signatures[-1]) and "__init__" in vars(base):
                signatures.append(inspect.signature(base).parameters)
    return signatures


def _takes_any_keyword(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def keywords(target: Callable[..., Any]) -> set[str]:
    """Return the names of all arguments that the target takes by keyword."""
    return {
        name
        for parameters in _signatures(target)
        for name, parameter in parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }


@contextmanager
def _working_folder_on_path() -> Iterator[None]:
    """Put the working folder on the import path for the block.

    `python -m fedsim` has it there already, and the `fedsim` command does not.
    """
    folder = str(Path.cwd())
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


def _import(path: str, group: str) -> Any:
    """Import the object at a dotted path, with a hint in the error if it does not exist."""
    module_name, _, attribute = path.rpartition(".")
    if not module_name or not all(part.isidentifier() for part in path.split(".")):
        hint = suggestion(path, BUILT_IN[group]) if group in BUILT_IN else ""
        raise SettingsError(f"There is no {group} '{path}'. {hint} Name your own as module.Name.")
    try:
        with _working_folder_on_path():
            module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        parent, _, name = module_name.rpartition(".")
        owner = getattr(sys.modules.get(parent), name, None)
        if inspect.isclass(owner) and hasattr(owner, attribute):  # A factory such as from_pretrained.
            return getattr(owner, attribute)
        if not (module_name + ".").startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        extra = ' Install it: pip install "fedsim[datasets]".' if error.name == "flwr_datasets" else ""
        raise SettingsError(
            f"Cannot import the {group} {path}: there is no module '{error.name}' in {Path.cwd()} or "
            f"among the installed packages.{extra}"
        ) from None
    if not hasattr(module, attribute):
        public = [name for name, value in vars(module).items() if callable(value) and name[0] != "_"]
        raise SettingsError(
            f"Cannot import the {group} {path}: {module_name} has no '{attribute}'. "
            + suggestion(attribute, public)
        )
    return getattr(module, attribute)
