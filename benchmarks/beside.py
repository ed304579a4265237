"""Time whole commands in this tree and in an earlier commit, turn by turn.

    python benchmarks/beside.py COMMIT [NAME...] [--turns N]

Use an otherwise idle machine. They need the real data sets. Short runs compile both sides' kernels first.
"""

import argparse
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from process import python
from same_results import ROOT, check_out
from sites import HEART_KEYS, write_hospitals
from study_a import SETTINGS

from fedsim.data.cache import data_folder

STROKE = ["dataset=table", "dataset.target=ID14", "dataset.client_column=COUNTRY"]
COMPILING = ("folds=1 rounds=2", "folds=1 rounds=2 model=mlp", "folds=1 rounds=2 model=trees")


def commands(folder: Path) -> dict[str, list[object]]:
    """The arguments of `python -m`, by name."""
    rehearsal = ["fedsim.hub", "rehearse", *write_hospitals(folder), *HEART_KEYS]
    return {
        "default": ["fedsim"],
        "stroke": ["fedsim", *STROKE, f"dataset.path={data_folder().absolute()}/stroke/death14.csv"],
        "study": ["fedsim", *SETTINGS.split()],
        "heart-glm": [*rehearsal, "model=glm"],
        "heart-trees": [*rehearsal, "model=trees"],
    }


def seconds(tree: Path, arguments: list[object]) -> float:
    with TemporaryDirectory() as output:
        return python("-m", *arguments, f"output={output}", environment={"PYTHONPATH": str(tree)}).seconds


def main(commit: str, names: list[str], turns: int) -> None:
    print(f"| Work | {commit} | This tree | Ratio of medians |\n|---|---|---|---|")
    with TemporaryDirectory() as folder:
        trees, known = (check_out(commit, Path(folder, "code")), ROOT), commands(Path(folder))
        for tree in trees:
            for settings in COMPILING:
                seconds(tree, ["fedsim", *settings.split()])
        for name in names or known:
            by_turn = [[seconds(tree, known[name]) for tree in trees] for _ in range(turns)]
            old, new = zip(*by_turn, strict=True)
            shown = (f"{median(side):.3g} s ({min(side):.3g} to {max(side):.3g})" for side in (old, new))
            print(f"| {name} | {' | '.join(shown)} | {median(old) / median(new):.2f}x |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--turns", type=int, default=3)
    main(**vars(parser.parse_args()))
