"""From the settings that a user gave to the settings that a run uses."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from fedsim.errors import SettingsError
from fedsim.explain.settings import Explain, built_in_method
from fedsim.models.recipes import Recipe, Situation
from fedsim.models.settings import Optimizer
from fedsim.partition.flower_datasets import named_clients
from fedsim.privacy.settings import ADAPTIVE, Privacy
from fedsim.settings import client_options
from fedsim.settings.defaults import recipe_for
from fedsim.settings.experiment import Experiment, ResolvedExperiment
from fedsim.settings.families import family_class, learns_from_sums
from fedsim.settings.model_choice import chosen_model
from fedsim.settings.one_split import for_one_split
from fedsim.settings.plugins import BUILT_IN, Plugin, keywords
from fedsim.validation import is_auto

if TYPE_CHECKING:
    from fedsim.data.dataset import Dataset

DEFAULT_EPSILON = 10.0


@dataclass(frozen=True)
class Resolved:
    """A run's settings. In `experiment` no "auto" is left, and settings without effect have their default.

    `baseline` is the same without privacy: the central and local-only models train by it, so that privacy
    does not handicap what the federation is compared with. `chosen` lists the keys that the user set in
    `given`.
    """

    experiment: ResolvedExperiment
    baseline: ResolvedExperiment
    given: Experiment
    chosen: tuple[str, ...]
    notices: tuple[str, ...]

    @property
    def follows_client_rows(self) -> bool:
        return family_class(self.baseline.model).follows_client_rows

    def local_only(self, dataset: "Dataset", rows: int) -> ResolvedExperiment:
        """Return the settings by which a client with so many rows trains alone.

        They are `baseline`, unless the model's defaults depend on the number of training rows.
        """
        if not self.follows_client_rows:
            return self.baseline
        alone = replace(self.given, model=self.baseline.model, privacy=Privacy(mechanism="none"))
        return _fill(alone, dataset, [], rows)


def chosen_plugin(part: Any, group: str, default: str, notices: list[str]) -> Plugin:
    """Return a part as a Plugin, with `default` in place of "auto".

    A built-in comes back with all its arguments spelt out, and without those of its siblings.
    """
    plugin = Plugin.of(part)
    given = plugin.given_arguments
    plugin = Plugin(default if is_auto(plugin.target) else plugin.target, **given)
    if not plugin.is_built_in(group):
        return plugin
    parameters = inspect.signature(plugin.load(group)).parameters
    for key in sorted(given.keys() - parameters.keys()):
        if any(key in keywords(Plugin(sibling).load(group)) for sibling in BUILT_IN[group]):
            notices.append(f"{group}.{key} has no effect with {group}={plugin.target}.")
            del given[key]
    defaults = {name: arg.default for name, arg in parameters.items() if arg.default is not arg.empty}
    return Plugin(plugin.target, **{**defaults, **given})


def chosen_partition(experiment: Experiment, has_sites: bool, notices: list[str]) -> Plugin:
    return chosen_plugin(experiment.partition, "partition", "natural" if has_sites else "uni", notices)


def resolve(experiment: Experiment, dataset: "Dataset") -> Resolved:
    """Replace every "auto" with the value that suits the data set, and reset settings without effect."""
    notices: list[str] = []
    _check_site_split(experiment, dataset)
    privacy = effective_privacy(experiment.privacy, learns_from_sums(experiment), notices)
    explain = _explain_for_rows(experiment.explain, dataset, notices)
    resolved = _fill(replace(experiment, privacy=privacy, explain=explain), dataset, notices)
    # One start must fit all models.
    baseline_picks_model = is_auto(Plugin.of(experiment.model).target) and not experiment.start
    baseline_picks_model |= family_class(experiment.model).learns_from_sums
    model = experiment.model if baseline_picks_model else resolved.model
    baseline = _fill(replace(experiment, model=model, privacy=Privacy(mechanism="none")), dataset, [])
    if privacy.enabled:
        resolved = under_privacy(resolved, experiment, notices)
        baseline = replace(baseline, patience=None, stop_on="validation")
    resolved = without_idle_settings(for_one_split(resolved, experiment, notices), notices)
    if dataset.times is not None and experiment.split != "time":
        notices.append("Without split=time, dataset.time_column only keeps that column out of the features.")
    return Resolved(resolved, baseline, experiment, _keys_not_auto(experiment), tuple(notices))


def _explain_for_rows(explain: Explain | None, dataset: "Dataset", notices: list[str]) -> Explain | None:
    """Choose another method where the default cannot take the rows."""
    if not (explain and explain.method == "expected_gradients" and dataset.holds_integers):
        return explain
    method = "integrated_gradients" if dataset.vocabulary else "permutation"
    notices.append(f"Integers have no gradient, so these rows are explained by explain.method={method}.")
    return replace(explain, method=method)


def _check_site_split(experiment: Experiment, dataset: "Dataset") -> None:
    """Refuse split=site with data or settings that it cannot work with."""
    if experiment.split != "site":
        return
    if len(dataset.site_names) < 2:
        raise SettingsError(
            "split=site tests on sites that took no part, so it needs data of two sites or more: a table "
            "with dataset.client_column, arrays with `sites`, or femnist."
        )
    if chosen_partition(experiment, True, []).target != "natural":
        raise SettingsError("split=site makes each site a client. Leave partition out.")
    if experiment.alone is True:
        raise SettingsError(
            "Under split=site a site that trains has no test rows, so its own model could not be scored. "
            "Leave alone out; split=random shows what each site gains."
        )


def _filled(settings: Any, prefix: str, recipe: Recipe) -> dict[str, Any]:
    names = (field.name for field in fields(settings))
    return {name: recipe[prefix + name] for name in names if is_auto(getattr(settings, name))}


def _fill(
    experiment: Experiment, dataset: "Dataset", notices: list[str], training_rows: int | None = None
) -> ResolvedExperiment:
    """Fill in every "auto" from the defaults for this data set, model and privacy."""
    partition = chosen_partition(experiment, dataset.sites is not None, notices)
    privacy = experiment.privacy
    model = chosen_model(experiment, dataset, notices)
    recipe = recipe_for(
        Situation(
            dataset=dataset.name,
            rows=dataset.planned_rows,
            training_rows=training_rows or _training_rows(experiment, dataset),
            sites=len(dataset.site_names),
            own_split=dataset.test is not None,
            pixel_scaling=dataset.pixel_scaling,
            model=model.name if model.is_built_in("model") else "",
            privacy=privacy,
            task=dataset.task.name,
            split=experiment.split,
            columns=len(dataset.features),
            integers=dataset.holds_integers,
            personal=client_options.given_option(experiment, "personal").target != client_options.NONE,
            groups=dataset.group_count,
            given=_given_schedule(experiment),
        ),
        family_class(model),
    )
    name = experiment.optimizer.name
    if name == "adamw":  # It takes Adam's rate. A recipe's L2 penalty is on another scale than its decay.
        name, recipe["optimizer.weight_decay"] = "adam", 0.01
    if not is_auto(name) and name != recipe["optimizer.name"]:
        recipe |= {"optimizer.lr": recipe[f"rate of {name}"], "optimizer.momentum": 0.0}
    recipe["clients"] = named_clients(partition.target, partition.arguments) or recipe["clients"]
    recipe |= {"partition": None, "model": None, "device": experiment.device}  # made below, or later
    suggested = {
        key.removeprefix("model."): value for key, value in recipe.items() if key.startswith("model.")
    }
    explain = experiment.explain
    top_level: dict[str, Any] = _filled(experiment, "", recipe) | {
        "partition": partition,
        "model": Plugin(model.target, **{**suggested, **model.arguments}),
        "strategy": Plugin.of(experiment.strategy),
        **client_options.chosen_options(experiment, chosen_plugin, notices),
        "hooks": named_hooks(experiment.hooks),
        "optimizer": replace(experiment.optimizer, **_filled(experiment.optimizer, "optimizer.", recipe)),
        "privacy": replace(privacy, **_filled(privacy, "privacy.", recipe)),
        "explain": explain and _filled_explain(explain, recipe, notices),
    }
    given = {field.name: getattr(experiment, field.name) for field in fields(Experiment)}
    return ResolvedExperiment(**(given | top_level))


def _filled_explain(explain: Explain, recipe: Recipe, notices: list[str]) -> Explain:
    """Fill in the `explain` keys, and make a Plugin of the user's explainer."""
    floors = recipe["explain.floors"] if is_auto(explain.floors) else explain.floors
    recipe = {**recipe, "explain.faithfulness": floors}
    if explain.method == "integrated_gradients":
        recipe["explain.samples"] = 50  # One line to integrate along needs far fewer than many.
    elif not built_in_method(explain):
        if not is_auto(explain.samples):
            notices.append("explain.samples has no effect with an explainer of your own.")
        explain = replace(explain, method=Plugin.of(explain.method), samples=1)
    return replace(explain, **_filled(explain, "explain.", recipe))


def _training_rows(experiment: Experiment, dataset: "Dataset") -> int:
    """Estimate the number of training rows in a fold."""
    one_split = is_auto(experiment.folds) or experiment.folds == 1
    if one_split and dataset.test is not None:
        return int((~dataset.test).sum())
    if experiment.folds == 0:
        return dataset.planned_rows
    return math.ceil(dataset.planned_rows * (1 - 1 / (5 if one_split else experiment.folds)))


def _given_schedule(experiment: Experiment) -> Recipe:
    keys = ("clients", "rounds", "local_epochs")
    given = {key: getattr(experiment, key) for key in keys} | {"batch_size": experiment.optimizer.batch_size}
    return {key: value for key, value in given.items() if value != 0 and not is_auto(value)}


def with_torch(resolved: Resolved) -> Resolved:
    """Settle the model's arguments and the device. This may import torch, so quicker checks come first."""
    from fedsim.runtime.process import resolve_device

    notices = list(resolved.notices)
    device = resolve_device(resolved.experiment.device)
    model = chosen_plugin(resolved.experiment.model, "model", "mlp", notices)
    experiment = replace(resolved.experiment, model=model, device=device)
    baseline_model = chosen_plugin(resolved.baseline.model, "model", "mlp", [])
    baseline = replace(resolved.baseline, model=baseline_model, device=device)
    return replace(resolved, experiment=experiment, baseline=baseline, notices=tuple(notices))


def named_hooks(hooks: Any) -> dict[str, Plugin]:
    if isinstance(hooks, Mapping):
        return {str(name): Plugin.of(hook) for name, hook in hooks.items()}
    named: dict[str, Plugin] = {}
    for hook in map(Plugin.of, hooks):
        named[f"{hook.name}_{len(named)}" if hook.name in named else hook.name] = hook
    return named


def _keys_not_auto(experiment: Experiment) -> tuple[str, ...]:
    """List the keys that are not "auto"."""
    keys = []
    for field in fields(experiment):
        value = getattr(experiment, field.name)
        if field.name in ("optimizer", "privacy", "explain") and value is not None:
            keys += [f"{field.name}.{key}" for key, item in vars(value).items() if not is_auto(item)]
        elif field.name in client_options.PLUGIN_GROUPS:
            plugin = Plugin.of(value)
            keys += [] if is_auto(plugin.target) else [field.name]
            keys += [f"{field.name}.{key}" for key in plugin.given_arguments]
        elif not is_auto(value):
            keys.append(field.name)
    return tuple(keys)


def effective_privacy(privacy: Privacy, summed: bool, notices: list[str]) -> Privacy:
    """Fill in the mechanism and ε, and reset the privacy settings that have no effect.

    `summed` says whether the model learns from exact sums.
    """
    if not privacy.enabled:
        # Exact sums can be masked without any noise.
        masked = summed and privacy.trust == "secagg"
        kept = Privacy(trust="secagg", colluding=privacy.colluding) if masked else Privacy()
        if is_auto(privacy.mechanism) and privacy != kept:
            notices.append(
                "The privacy settings have no effect until privacy.epsilon or a mechanism is given."
            )
        return replace(kept, mechanism="none")
    epsilon = DEFAULT_EPSILON if privacy.epsilon is None else privacy.epsilon
    privacy = replace(
        privacy,
        mechanism="gaussian" if is_auto(privacy.mechanism) else privacy.mechanism,
        epsilon=epsilon,
        colluding=privacy.colluding if privacy.trust == "secagg" else 0,
        quantile=privacy.quantile if privacy.clip == ADAPTIVE and privacy.noisy else Privacy.quantile,
        neighbours=privacy.neighbours if privacy.unit == "record" else "replace",
        half_weight=privacy.half_weight if (privacy.unit, privacy.trust) == ("record", "local") else 0,
    )
    if privacy.noise_multiplier is not None:
        return replace(privacy, epsilon=None, accounting="tight")
    if epsilon == math.inf:
        return replace(privacy, mechanism="gaussian", clip=1.0, accounting="tight")
    return privacy


def under_privacy(resolved: ResolvedExperiment, given: Experiment, notices: list[str]) -> ResolvedExperiment:
    """Change the settings that privacy rules out, with a notice for each that has no effect."""
    privacy = resolved.privacy
    if resolved.patience is not None:
        notices.append(
            f"Privacy turns patience off, since stopping would depend on private rows: all {resolved.rounds} "
            "rounds run."
        )
        resolved = replace(resolved, patience=None)
    if privacy.unit == "record" and privacy.trust != "local":
        if resolved.local_epochs != 1 or resolved.optimizer.batch_size is not None:
            notices.append(
                f"Under privacy.trust={privacy.trust} a client sends one gradient sum over all its rows a "
                "round, so local_epochs and optimizer.batch_size do not apply to the federated model."
            )
        resolved = replace(resolved, local_epochs=1, optimizer=replace(resolved.optimizer, batch_size=None))
        if not resolved.optimizer.keep_state:
            notices.append(
                f"optimizer.keep_state has no effect under privacy.trust={privacy.trust}: the server holds "
                "the only optimizer."
            )
            resolved = replace(resolved, optimizer=replace(resolved.optimizer, keep_state=True))
    if given.privacy.colluding and privacy.trust != "secagg":
        notices.append("privacy.colluding has no effect without privacy.trust=secagg.")
    if not is_auto(given.privacy.quantile) and given.privacy.clip != ADAPTIVE:
        notices.append("privacy.quantile has no effect without privacy.clip=adaptive.")
    if given.privacy.neighbours != privacy.neighbours:
        notices.append(
            "privacy.neighbours has no effect with privacy.unit=client, where privacy.trust decides."
        )
    if not is_auto(given.privacy.half_weight) and given.privacy.half_weight != privacy.half_weight:
        notices.append("privacy.half_weight has no effect without privacy.trust=local and unit=record.")
    if given.privacy.epsilon is not None and privacy.epsilon is None:
        notices.append("privacy.noise_multiplier takes the place of privacy.epsilon.")
    return resolved


def without_idle_settings(experiment: ResolvedExperiment, notices: list[str]) -> ResolvedExperiment:
    """Reset the settings that have no effect, so that studies which differ only in them are one run."""
    changes: dict[str, Any] = {}
    if experiment.participation == 1:
        changes["sampling"] = "turn"
    if experiment.patience is None:
        changes["stop_on"] = "validation"
    elif experiment.validation and experiment.stop_on == "validation":
        notices.append(
            "validation has no effect, since patience already holds a tenth of the training rows out, and "
            "those get the validation scores. For your share, add patience=null."
        )
        changes["validation"] = 0.0
    if experiment.explain and not experiment.explain.floors:
        changes["explain"] = replace(experiment.explain, seeds=Explain.seeds)
    optimizer: Optimizer = experiment.optimizer
    if optimizer.name != "sgd" and optimizer.momentum:
        notices.append("optimizer.momentum has no effect with Adam.")
        changes["optimizer"] = replace(optimizer, momentum=0.0)
    return replace(experiment, **changes)
