"""Run the benchmarks, each in a process of its own, and print their ratios as a table.

    python benchmarks/run.py [NAME...]

Use an otherwise idle machine. The first two need the EHMS and MNIST data, and the last two need Ray.
"""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from statistics import median

BENCHMARKS = {
    "study": ("Study A whole", "study_a", "measure"),
    "private": ("A private MNIST round", "private_round", "measure"),
    "step": ("An EHMS training step", "training_step", "measure"),
    "shap": ("SHAP for a row, at 200 samples", "shap_rows", "measure"),
    "round": ("A round of 1,000 small clients", "engines", "measure_round"),
    "job": ("A small job, start to end", "engines", "measure_small_job"),
}


def seconds_by_side(module: str, function: str) -> dict[str, list[float]]:
    code = f"import json, {module}; print(json.dumps({module}.{function}()))"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def duration(seconds: float) -> str:
    scale, unit = next(each for each in ((1, "s"), (1e3, "ms"), (1e6, "µs")) if seconds * each[0] >= 1)
    return f"{seconds * scale:.3g} {unit}"


def main(names: list[str]) -> None:
    if unknown := set(names) - BENCHMARKS.keys():
        sys.exit(f"There is no benchmark {unknown.pop()}. Choose from: {', '.join(BENCHMARKS)}.")
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    print(
        "| Work | fedsim | Peer | Ratio of medians | Lowest to highest |\n|---|---|---|---|---|", flush=True
    )
    for name in names or BENCHMARKS:
        work, *where = BENCHMARKS[name]
        sides = seconds_by_side(*where)
        for own in (side for side in sides if side.startswith("fedsim")):
            for peer in (side for side in sides if not side.startswith("fedsim")):
                ours, theirs = sides[own], sides[peer]
                cells = (
                    work + own.removeprefix("fedsim").replace("_", " "),
                    duration(median(ours)),
                    f"{duration(median(theirs))} ({peer})",
                    f"{median(theirs) / median(ours):.1f}x",
                    f"{min(theirs) / max(ours):.1f} to {max(theirs) / min(ours):.1f}",
                )
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
