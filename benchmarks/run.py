"""Run the benchmarks, and print their tables.

    python benchmarks/run.py [NAME...]

Use an otherwise idle machine. They need the real data sets and Ray; docs/benchmarks.md has the methods.
"""

import json
import os
import platform
import sys
from statistics import median

import limits
import link
import sites
from process import python

RATIOS = {
    "study": ("The SHAP study on EHMS, whole", "study_a", "measure"),
    "step": ("An EHMS training step", "training_step", "measure"),
    "class": ("A round of MNIST with its CNN as a class", "fast_paths", "measure_class"),
    "options": ("30 rounds of EHMS", "fast_paths", "measure_options"),
    "wide": ("A step of a 784-200-200-10 network at batch 10", "fast_paths", "measure_wide"),
    "shap": ("SHAP for a row, at 200 samples", "shap_rows", "measure"),
    "private": ("A private MNIST round", "private_round", "measure"),
    "lora": ("A private step of DistilBERT with LoRA", "pretrained", "measure_lora"),
    "frozen": ("20 private rounds on a frozen ResNet-18", "pretrained", "measure_frozen"),
    "round": ("A round of 1,000 small clients", "engines", "measure_round"),
    "job": ("A small job, start to end", "engines", "measure_small_job"),
    "sites": ("A round at four real sites", "sites", "measure"),
}
LIMITS = {
    "answers": limits.answers,
    "growth": limits.growth,
    "jobs": limits.jobs,
    "presets": limits.presets,
    "heart": sites.heart,
    "line": link.studies,
    "memory": link.memory,
    "patience": link.patience,
}


def duration(seconds: float) -> str:
    scale, unit = next(each for each in ((1, "s"), (1e3, "ms"), (1e6, "µs")) if seconds * each[0] >= 1)
    return f"{float(f'{seconds * scale:.3g}'):,g} {unit}"


def ratios(names: list[str]) -> limits.Table:
    """Each is measured in a process of its own, which gives seconds by side."""
    yield "Work", "fedsim", "Peer", "Ratio of medians", "Lowest to highest"
    for work, module, function in map(RATIOS.get, names):
        done = python("-c", f"import json, {module}; print('sides', json.dumps({module}.{function}()))")
        sides = json.JSONDecoder().raw_decode(done.printed.rpartition("sides ")[2])[0]
        for own in (side for side in sides if side.startswith("fedsim")):
            for peer in (side for side in sides if not side.startswith("fedsim")):
                ours, theirs = sides[own], sides[peer]
                yield (
                    work + own.removeprefix("fedsim"),
                    duration(median(ours)),
                    f"{duration(median(theirs))} ({peer})",
                    f"{median(theirs) / median(ours):.3g}x",
                    f"{min(theirs) / max(ours):.3g} to {max(theirs) / min(ours):.3g}",
                )


def show(table: limits.Table) -> None:
    header = next(table)
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    for row in table:
        print(f"| {' | '.join(row)} |", flush=True)


def main(names: list[str]) -> None:
    known = [*RATIOS, *LIMITS]
    if unknown := set(names) - set(known):
        sys.exit(f"There is no benchmark {unknown.pop()}. Choose from: {', '.join(known)}.")
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    names = names or known
    if compared := [name for name in names if name in RATIOS]:
        show(ratios(compared))
    for name in filter(LIMITS.get, names):
        show(LIMITS[name]())


if __name__ == "__main__":
    main(sys.argv[1:])
