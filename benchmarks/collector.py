"""What each adjustment of Python's garbage collector saves a small job, in CPU seconds.

    python benchmarks/collector.py

Whole jobs scatter widely on a shared machine, so the collections and the exit are timed too.
Every job is a new process, and the variants take turns.
"""

import atexit
import contextlib
import gc
import resource
import statistics
import sys
import tempfile
import time

VARIANTS = ("both", "no_threshold", "no_exit_freeze")
JOB = ["folds=1", "rounds=5", "central_epochs=0", "explain=none", "report=false"]
REPEATS = 7


def job(variant):
    """Prints the CPU seconds in collections, and those of all before the exit."""
    marks = []
    gc.callbacks.append(lambda phase, details: marks.append(time.thread_time()))
    from fedsim.runtime import lifetime as garbage_collection

    if variant == "no_threshold":
        garbage_collection.collected_seldom = contextlib.nullcontext
    from fedsim.__main__ import main

    with tempfile.TemporaryDirectory() as output:
        status = main([*JOB, f"output={output}"])
    if variant == "no_exit_freeze":
        atexit.unregister(gc.freeze)
    gc.callbacks.clear()
    print(sum(marks[1::2]) - sum(marks[::2]), time.process_time())
    return status


def measure(variant):
    from process import python

    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    finished = python(__file__, variant)
    whole = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    collections, until_exit = map(float, finished.printed.split()[-2:])
    return {"collections": collections, "exit": whole - until_exit, "cpu": whole, "wall": finished.seconds}


def compare():
    measure("both")  # fills the cache of compiled kernels
    repeats = [{variant: measure(variant) for variant in VARIANTS} for _ in range(REPEATS)]
    for variant in VARIANTS:
        print(variant)
        for part in repeats[0][variant]:
            seconds = [repeat[variant][part] for repeat in repeats]
            print(f"  {part:12}{statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})")


if __name__ == "__main__":
    sys.exit(job(sys.argv[1]) if sys.argv[1:] else compare())
