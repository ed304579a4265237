"""The pipeline of a study, from the user's file to the stored tables and the report."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fedsim.errors import memory_explained
from fedsim.privacy import secret
from fedsim.runtime.helpers import helpers_started, import_in_helpers
from fedsim.runtime.lifetime import collected_seldom
from fedsim.runtime.progress import bar, notice
from fedsim.runtime.seeds import generator, seeded_globals
from fedsim.settings.experiment import Experiment
from fedsim.settings.parts import load_dataset
from fedsim.settings.plugins import Plugin
from fedsim.settings.resolve import resolve
from fedsim.study.identity import identify
from fedsim.study.validate import check_settings
from fedsim.types import FEDERATED

if TYPE_CHECKING:
    from fedsim.analyses.analysis import Results
    from fedsim.results import Run
    from fedsim.study.lifecycle import Study
    from fedsim.training.design import Design
    from fedsim.training.history import RoundListener
    from fedsim.training.workspace import Consortium, Workspace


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
    with (
        collected_seldom(),
        seeded_globals(generator(0, "imports")),  # some libraries draw on import
        helpers_for(experiment),
    ):
        return run_study(prepare(experiment)).stored()


def helpers_for(experiment: object) -> AbstractContextManager[None]:
    """Start helper processes, if the study has explanations or a report and so lasts long enough to gain."""
    if not isinstance(experiment, Experiment):
        return nullcontext()
    if experiment.explain is None or experiment.folds in (0, 1):
        return helpers_started(experiment.workers, _report_modules(experiment))
    modules = ["fedsim.study.folds"]
    if Plugin.of(experiment.model).target not in ("glm", "trees"):
        modules.append("fedsim.models.neural.model")
    return helpers_started(experiment.workers, modules)


def _report_modules(experiment: Experiment) -> list[str]:
    """Name the modules that a helper needs to draw the report's figures."""
    if not experiment.report:
        return []
    return ["fedsim.report.build"] if experiment.explain is None else ["fedsim.report.build", "shap"]


@memory_explained()
def prepare(experiment: Experiment) -> "Study":
    """Load the data and make every check. Nothing trains, and no run is stored.

    Checks run in the order of their cost, and so do imports: a mistake in a setting need not wait for torch.
    """
    start = getattr(experiment, "start", None)  # As given: an equation becomes an argument of the model.
    experiment = check_settings(experiment)
    source, dataset, notices = load_dataset(experiment)

    from fedsim.study.questions import require_no_questions
    from fedsim.training import design

    try:
        resolved = resolve(experiment, dataset)
        dataset = design.as_studied(dataset, resolved.experiment)
    finally:  # The table's questions may be the cause of any other error.
        if not experiment.privacy.enabled:  # Privacy may add one, which has to wait for the plan.
            require_no_questions(dataset)
    folds = design.split_and_partition(resolved.experiment, dataset)

    from fedsim.analyses import listed  # noqa: F401 - it lists the analyses, and the queries that ε pays for

    plan = design.plan_privacy(resolved.experiment, dataset, folds)
    require_no_questions(dataset, plan, folds[0])
    designed = design.settle(resolved, dataset, folds, plan)

    from fedsim.study import device, lifecycle, start_history, validate_parts

    designed = device.on_faster_device(designed)
    identity = identify(designed.resolved, source, dataset)
    if designed.experiment.privacy.needs_secret:
        designed = replace(designed, key=secret.run_key(identity.id))
    designed, of_start = start_history.with_start_history(designed, start, identity)
    on_paths, warnings = validate_parts.check_parts(designed)
    notices += [*designed.resolved.notices, *on_paths]
    return lifecycle.Study(designed, identity, notices, [*of_start, *warnings, *identity.warnings])


@memory_explained()
def run_study(study: "Study", consortium: "Consortium | None" = None, shared: Path | None = None) -> "Study":
    """Train and analyse a checked study, with simulated clients or with a `consortium` of real sites.

    `shared` is where the studies of a sweep keep the central models that they have in common.
    """
    from fedsim.study.outputs import write_results
    from fedsim.training.history import RoundListener
    from fedsim.training.workspace import Consortium

    listener, consortium = RoundListener(study.design, study.folder), consortium or Consortium()
    if study.computed:
        listener.replay(study.stored().history)
    if study.reuse():
        return study
    with study.locked():
        if not study.computed:
            with (
                study.computing(shared, consortium) as workspace,
                consortium.convened(study.design) as design,
            ):
                results = _train_and_analyse(study, design, workspace, listener)
                study.store_summary(write_results(study.folder, results), workspace)
        study.finish()
    return study


def _train_and_analyse(
    study: "Study", design: "Design", workspace: "Workspace", listener: "RoundListener"
) -> "Results":
    """Prepare, train, store and analyse each fold, and return the analyses' results."""
    from fedsim.analyses.analysis import Results, TrainedFold, analyses_for
    from fedsim.clients.query import has_final_fit
    from fedsim.study.folds import trained_folds
    from fedsim.study.outputs import record_history, write_model
    from fedsim.training.final import train_final

    def stored(trained: "TrainedFold") -> "TrainedFold":
        for model, (training, *_) in trained.trainings.items():
            write_model(study.folder, model, trained.encodings[model], training.weights, study.identity)
        return trained

    results, folds, kept_rounds, final = Results(), design.experiment.folds, [], None
    analyses = [analysis(design, workspace, results) for analysis in analyses_for(design)]
    has_user_code = bool(study.identity.plugin_code or design.experiment.on_round)
    with bar("Folds", folds) as advance:
        for trained in map(stored, trained_folds(design, workspace, listener, has_user_code)):
            if trained.fold.index == 0:  # The helpers have their folds by now, so this waits behind them.
                import_in_helpers(_report_modules(design.experiment))
            for analysis in analyses:
                analysis.add_fold(trained)
            kept_rounds.append(trained.trainings[FEDERATED][0].rounds.kept_round)
            final = final or trained
            notice(f"Fold {trained.fold.index + 1} of {folds} is done.")
            advance(1)
    if has_final_fit(design.experiment, design.dataset):
        fold = workspace.consortium.whole_fold(design)
        clients = workspace.consortium.clients(design, fold, workspace.engine)
        encoded, training = train_final(design, fold, clients, workspace, kept_rounds)
        final = stored(TrainedFold(fold, clients, {FEDERATED: encoded}, {FEDERATED: [training]}))
    assert final is not None
    for analysis in analyses:
        if not folds:
            analysis.add_fold(final)
        analysis.add_final(final)
    for analysis in analyses:
        analysis.finish()
    record_history(results, final.encodings[FEDERATED], study.identity)
    return results
