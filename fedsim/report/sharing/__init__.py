"""A copy of a run for others.

A copy is built up from lists of what may go into it, and never by removing from the original. So a file,
column or key that a later release adds stays out until it is listed here.
"""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from fedsim.errors import StoreError
from fedsim.report.sharing import with_noise, without_noise
from fedsim.report.sharing.contents import Contents
from fedsim.report.sharing.page import write_copy_page
from fedsim.results import Run
from fedsim.runtime.seeds import generator, seeded_globals
from fedsim.store.checksums import checksums
from fedsim.store.files import write_bytes, write_json, write_table
from fedsim.store.folder import SUMMARY, was_edited, write_summary
from fedsim.validation import path


def share(run: Run | str | os.PathLike[str], folder: str | os.PathLike[str]) -> Path:
    """Copy what others may see of a run, as `python -m fedsim.report --share` does.

    The copy has no row, cell, model or checksum of the data, and no name or score of fewer than five rows.
    Of a run with noise it has only what ε covers, and so no exact scores. docs/sharing.md has the rules.

    Parameters
    ----------
    run : Run or path
        The run, or its folder.
    folder : path
        Where the copy goes. It must be new, or empty.

    Returns
    -------
    Path
        That folder. Its report says what was withheld, and `load` opens it.

    Examples
    --------
    >>> import fedsim
    >>> run = fedsim.run(fedsim.Experiment(folds=2, rounds=3, explain=None, report=False))
    >>> copy = fedsim.load(fedsim.share(run, "for_a_colleague"))
    >>> copy.scores.equals(run.scores), list(copy.folder.rglob("*.parquet"))
    (True, [])
    """
    run, out = run if isinstance(run, Run) else Run(run), Path(path("folder", folder)).expanduser()
    _check(run, out)
    with seeded_globals(generator(0, "imports")):  # some libraries draw on import
        contents = (
            with_noise.copy_contents(run) if with_noise.has_noise(run) else without_noise.copy_contents(run)
        )
        with tempfile.TemporaryDirectory() as draft:
            _write(Path(draft), contents)
            _deliver(Path(draft), out)
    return out


def _check(run: Run, out: Path) -> None:
    """Refuse a folder that is not empty, and a run that cannot be shared."""
    if out.exists() and not (out.is_dir() and next(out.iterdir(), None) is None):
        raise StoreError(f"{out} is not an empty folder. A copy for sharing needs one of its own.")
    if "withheld" in run.summary:
        raise StoreError(f"{run.folder} is a copy for sharing already. Make a new one from the original run.")
    if was_edited(run.summary):
        raise StoreError(
            f"The summary of {run.folder} was changed, and a copy would hide that. Run it again."
        )
    if run.summary.get("sites") == [] or "owner" in run.summary:
        raise StoreError(
            f"{run.folder} is a site's own folder, which stays there. Share the hub's run folder."
        )


def _write(folder: Path, contents: Contents) -> None:
    """Write a copy's tables, summary and page."""
    for file, table in contents.tables.items():
        write_table(folder / file, table)
    write_json(folder / "privacy.json", contents.privacy)
    files = {
        "tables": sorted(contents.tables),
        "withheld": sorted(set(contents.original_tables) - set(contents.tables)),
        "checksums": checksums(folder, [*contents.tables, "privacy.json"]),
    }
    write_summary(folder, {**contents.summary, "withheld_notes": contents.notes, **files})
    write_copy_page(folder, contents)


def _deliver(draft: Path, out: Path) -> None:
    """Copy the finished draft, or leave nothing. The summary goes last: without it no run opens."""
    existed = out.exists()
    files = [file.relative_to(draft) for file in draft.rglob("*") if file.is_file()]
    try:
        for file in sorted(files, key=lambda file: file == Path(SUMMARY)):
            write_bytes(out / file, (draft / file).read_bytes())
    except BaseException:
        with suppress(OSError):
            for entry in draft.iterdir():
                if entry.is_dir():
                    shutil.rmtree(out / entry.name, ignore_errors=True)
                else:
                    (out / entry.name).unlink(missing_ok=True)
            if not existed:
                out.rmdir()
        raise
