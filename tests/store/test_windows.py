"""What the files do on Windows, with its refusals mocked."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from fedsim.errors import StoreError
from fedsim.store import files


@pytest.fixture
def held(monkeypatch):
    """Another program holds every file, for so many tries to replace it."""

    def hold(tries):
        replace, refusals = Path.replace, iter(range(tries))

        def refusing(path, target):
            if next(refusals, None) is None:
                return replace(path, target)
            error = PermissionError(13, "Access is denied")
            error.winerror = 5
            raise error

        monkeypatch.setattr(Path, "replace", refusing)
        monkeypatch.setattr(files, "time", SimpleNamespace(sleep=lambda seconds: None))

    return hold


def test_a_file_that_a_scanner_holds_for_a_moment_is_written(tmp_path, held):
    held(3)
    files.write_bytes(tmp_path / "scores.csv", b"new")
    assert (tmp_path / "scores.csv").read_bytes() == b"new"


def test_a_file_that_stays_open_is_kept_and_the_remedy_named(tmp_path, held):
    (file := tmp_path / "scores.csv").write_bytes(b"old")
    held(100)
    with pytest.raises(StoreError, match="Close the program that has it open, such as Excel"):
        files.write_bytes(file, b"new")
    assert file.read_bytes() == b"old" and list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("exists", [False, True])
def test_a_private_folder_gets_its_mode_as_it_is_made(tmp_path, monkeypatch, exists):
    folder = tmp_path / "site"
    if exists:
        folder.mkdir(0o755)
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(Path, "chmod", lambda *_: None)
    files.make_private_folder(folder)
    assert sys.platform == "win32" or folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("refused", "accepted"), [((3, 11, 9), (3, 11, 10)), ((3, 12, 3), (3, 12, 4)), ((3, 12, 0), (3, 13, 0))]
)
def test_a_python_that_sets_no_access_list_is_refused(monkeypatch, refused, accepted):
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32", version_info=accepted))
    files.require_private_folders()
    files.sys.version_info = refused
    with pytest.raises(StoreError, match=r"Python 3\.12\.4 or later"):
        files.require_private_folders()
