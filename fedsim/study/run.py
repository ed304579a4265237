"""The pipeline of a study, from the user's file to the stored tables and the report."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fedsim.errors import memory_explained
from fedsim.privacy import secret
from fedsim.runtime.garbage_collection import collected_seldom
from fedsim.runtime.progress import bar, notice
from fedsim.runtime.seeds import generator, seeded_globals
from fedsim.settings.experiment import Experiment
from fedsim.settings.parts import load_dataset
from fedsim.settings.resolve import resolve
from fedsim.study.identity import identify
from fedsim.study.validate import check_settings
from fedsim.types import FEDERATED

if TYPE_CHECKING:
    from fedsim.results import Run
    from fedsim.study.lifecycle import Study


def run(experiment: Experiment) -> "Run":
    """Train, score and explain an experiment's models, and store the results in a run folder.

    Every check comes before any training. An unfinished run of the same experiment is resumed, and a finished
    one reused. Progress goes to standard error. The caller's random state is left as it was.

    Parameters
    ----------
    experiment : Experiment
        The settings. The run's folder is made under its `output`, with a report unless `report` is False.

    Returns
    -------
    Run
        The stored results.

    Raises
    ------
    FedsimError
        For a mistake in the settings or the data, a training that diverges, or a folder that cannot be
        written.

    Examples
    --------
    >>> import fedsim
    >>> run = fedsim.run(fedsim.Experiment(folds=2, rounds=3, explain=None, report=False))
    >>> run.scores.groupby("model").accuracy.mean().gt(0.8).to_dict()
    {'MC': True, 'MF': True}
    """
    with collected_seldom(), seeded_globals(generator(0, "imports")):  # some libraries draw on import
        return run_study(experiment).stored()


def prepare(experiment: Experiment) -> "Study":
    """Load the data and make every check. Nothing trains, and no run is stored."""
    return run_study(experiment, check_only=True)


@memory_explained()
def run_study(experiment: Experiment, shared: Path | None = None, check_only: bool = False) -> "Study":
    """`shared` is where the studies of a sweep keep the central models that they have in common.

    Checks run in the order of their cost, and so do imports: a mistake in a setting need not wait for torch.
    """
    check_settings(experiment)
    source, dataset, notices = load_dataset(experiment)

    from fedsim.training import design

    resolved = resolve(experiment, dataset)
    dataset = design.as_studied(dataset, resolved.experiment)
    folds = design.split_and_partition(resolved.experiment, dataset)
    plan = design.plan_privacy(resolved.experiment, dataset, folds)
    designed = design.settle(resolved, dataset, folds, plan)

    from fedsim.analyses import audit, coefficients
    from fedsim.analyses.explanations import scenarios
    from fedsim.study import device, lifecycle, outputs, validate_parts
    from fedsim.training import controls, history, personal, prepare, simulated, train

    designed = device.on_faster_device(designed)
    identity = identify(designed.resolved, source, dataset)
    if designed.experiment.privacy.needs_secret:
        designed = replace(designed, key=secret.run_key(identity.id))
    on_paths, warnings = validate_parts.check_parts(designed)
    notices += [*designed.resolved.notices, *on_paths]
    study = lifecycle.Study(designed, identity, notices, [*warnings, *identity.warnings])
    if check_only:
        return study
    listener = history.RoundListener(designed, study.folder)
    if study.computed:
        listener.replay(study.stored().history)
    if study.reuse():
        return study

    with study.locked():
        if not study.computed:
            with study.computing(shared) as workspace, bar("Folds", len(folds)) as advance:
                tables = outputs.TableWriter(study)
                for fold in folds:
                    clients = simulated.SimulatedClients.of_fold(designed, fold, workspace.engine)
                    encoded = prepare.prepare_fold(designed, fold, clients)
                    trainings = train.train_models(encoded, workspace, listener)
                    own = personal.train_personal(encoded[FEDERATED], trainings[FEDERATED][0], workspace)
                    encoded = {**encoded, **dict.fromkeys(own, encoded[FEDERATED])}
                    trainings = {**trainings, **{model: [each] for model, each in own.items()}}
                    tables.add_trainings(encoded, trainings)
                    if experiment.explain:
                        control_models = controls.train_controls(encoded, workspace)
                        explained = scenarios.explain_fold(
                            encoded, trainings, clients, control_models, workspace
                        )
                        tables.add_explanations(explained)
                    if fold.index == 0:
                        tables.add_coefficients(coefficients.coefficients(encoded, trainings, workspace))
                    if experiment.privacy.audit and fold.index == 0:
                        tables.add_audit(audit.audit(encoded, trainings, workspace))
                    notice(f"Fold {fold.index + 1} of {len(folds)} is done.")
                    advance(1)
                study.store_summary(tables.write_tables(), workspace)
        study.finish()
    return study
