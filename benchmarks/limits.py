"""The benchmarks without a peer: quick answers, gentle growth and bounded memory. Each gives a table."""

from collections.abc import Iterator
from statistics import median
from tempfile import TemporaryDirectory

from engine_job import MARKING, round_seconds, with_fedsim
from process import Finished, command, python

from fedsim.cli.config_files import ConfigFiles

Table = Iterator[tuple[str, ...]]

ANSWERS = {
    "--help": 0,
    "roundz=1": 2,
    "privacy.epsilon=-1": 2,
    "model.dropout=2": 2,
    "+strategy.fraction=1": 2,
    "strategy=median privacy.epsilon=1 privacy.trust=central": 2,
    "clients=99999": 2,
    "model=mnist_cnn": 2,
    "+experiment=mnist_dp clients=99999": 2,
    "device=cuda:99": 2,
}
# shap's own explainer takes a row at a time: all of this preset's rows take a quarter of an hour.
SHORTENED = {"ehms_paper": " explain.rows=100", "niid_bench": " rounds=2"}
ATTACK_SWEEP = (
    "-m dataset=digits model=mlp clients=8 "
    "attack=none,label_flip,sign_flip,noise strategy=fedavg,median,krum "
    "explain.floors=false report=false"
)


def _spread(values: list[float], digits: int) -> str:
    return f"{median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def answers(repeats: int = 5) -> Table:
    yield "Arguments", "Seconds to the answer"
    for settings, status in ANSWERS.items():
        yield f"`{settings}`", _spread([command(settings, status).seconds for _ in range(repeats)], 1)


def _mnist(clients: int, rounds: int, more: str) -> Finished:
    return command(f"+experiment=mnist_dp clients={clients} rounds={rounds} {more}")


def growth(repeats: int = 3) -> Table:
    yield "Job", "Clients", "Rounds", "Seconds a round", "Seconds in all", "Peak MB"
    for name, job in {"20 rows a client": with_fedsim, "`mnist_dp`, 60,000 rows in all": _mnist}.items():
        job(100, 1, "report=false")  # may download and compile
        for clients, rounds in (100, 4), (100, 40), (1000, 4):
            runs = [job(clients, rounds, f"{MARKING} report=false") for _ in range(repeats)]
            yield (
                name,
                f"{clients:,}",
                str(rounds),
                _spread([median(round_seconds(run.printed, rounds)) for run in runs], 2),
                _spread([run.seconds for run in runs], 1),
                _spread([run.megabytes for run in runs], 0),
            )


def jobs() -> Table:
    yield "Job", "Seconds", "Peak MB"
    sweep = command(ATTACK_SWEEP)
    yield "Four attacks by three defences on `digits`", f"{sweep.seconds:.0f}", f"{sweep.megabytes:,.0f}"
    with TemporaryDirectory() as folder:
        run = python("large_images.py", folder)
    yield "Two rounds on 3 GB of images", f"{run.seconds:.0f}", f"{run.megabytes:,.0f}"


def presets() -> Table:
    yield "Arguments", "Seconds", "Peak MB"
    named = [
        f"+experiment={name}{SHORTENED.get(name, '')}" for name in ConfigFiles(None).options("experiment")
    ]
    for settings in ["", *named]:
        run = command(settings)
        yield f"`{settings}`" if settings else "None", f"{run.seconds:.0f}", f"{run.megabytes:,.0f}"
