"""python -m fedsim.report FOLDER... [--out DIR]"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from fedsim.errors import FedsimError
from fedsim.runtime.progress import notice, print_result


def main(arguments: Sequence[str] | None = None) -> int:
    """Build or share a report as the command line asks, and return the exit status."""
    parser = argparse.ArgumentParser(
        "python -m fedsim.report", description="Build one report from stored runs."
    )
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="FOLDER", help="a run, or a folder that holds runs"
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="where to write (default: one run's own folder; for several, report/ beside the first)",
    )
    parser.add_argument(
        "--target-score", type=float, metavar="SCORE", help="the score up to which rounds are counted"
    )
    parser.add_argument(
        "--share",
        type=Path,
        metavar="DIR",
        help="copy there what others may see of one run; under privacy, only what epsilon covers",
    )
    options = parser.parse_args(arguments)
    try:
        # Imported late, so that --help and a wrong folder answer at once.
        from fedsim.report.runs.selection import open_runs

        runs, failed = open_runs(options.folders)
        first, named_one_run = runs[0].folder, len(runs) == 1 and not failed
        out = options.out or (first if named_one_run else first.resolve().parent / "report")

        from fedsim.report.build import build_report, closing_summary
        from fedsim.report.sharing import share
        from fedsim.store.folder import in_words, report_faults

        if options.share and (not named_one_run or options.out or options.target_score is not None):
            raise FedsimError("--share takes one run's folder, and no other option.")
        if options.share:
            out = share(runs[0], options.share)
        elif (
            named_one_run and out == first and options.target_score is None and "withheld" in runs[0].summary
        ):
            # A copy for sharing cannot be built again, so its report is only checked.
            if faults := report_faults(out):
                raise FedsimError(f"In this copy for sharing, {in_words(faults)}. Ask for a new one.")
        else:
            build_report(runs, out, None, failed, options.target_score)
        print_result(f"{closing_summary(out)}\nReport: {out / 'report.html'}")
    except FedsimError as error:
        notice(f"Error: {error}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
