import ast
import importlib.metadata
import itertools
import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]


def files_under(folder):
    found = (each for each in folder.rglob("*") if each.is_file() and "__pycache__" not in each.parts)
    return {each.relative_to(folder).as_posix() for each in found}


def test_the_wheel_holds_all_of_fedsim_and_nothing_else(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    for name in ("fedsim", "conf", "tests"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "start.py"):
        shutil.copy(ROOT / name, source)
    install = ["install", "-q", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", *install, "--target", target, source], check=True)

    assert {each.name.partition("-")[0] for each in target.iterdir()} - {"bin", "Scripts"} == {"fedsim"}
    expected = files_under(source / "fedsim") | {f"conf/{name}" for name in files_under(source / "conf")}
    assert files_under(target / "fedsim") == expected

    (target / "fedsim/conf/strategy/installed.yaml").write_text("_target_: only.Here")
    command = [
        next(target.glob("[bS]*/fedsim*")),
        "--cfg",
        "job",
        "+experiment=mnist_dp",
        "strategy=installed",
    ]
    printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(target)})
    assert b"only.Here" in printed and b"mnist_cnn" in printed


def test_every_import_is_a_declared_dependency():
    def normal(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    imported = set()
    for file in (ROOT / "fedsim").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    declared, providers = (
        set(map(normal, PROJECT["dependencies"])),
        importlib.metadata.packages_distributions(),
    )
    outside = imported - sys.stdlib_module_names - {"fedsim", "ray", "datasets"}  # the last two are extras
    assert {name for name in outside if declared.isdisjoint(map(normal, providers[name]))} == set()


@pytest.mark.parametrize("system", ["linux x86_64", "linux aarch64", "win32 AMD64", "darwin arm64"])
def test_the_lock_has_one_fitting_version_of_every_dependency(system):
    text = (ROOT / "requirements.lock").read_text("utf-8")
    assert "://" not in text and "/" not in text  # It names no host and no path.
    pins = [Requirement(line) for line in text.splitlines() if not line.startswith("#")]
    declared = itertools.chain(PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())
    for requirement, python in itertools.product(map(Requirement, declared), ("3.11.0", "3.12.0", "3.13.0")):
        machine = dict(zip(("sys_platform", "platform_machine"), system.split(), strict=True))
        machine["python_full_version"] = python
        locked = [
            str(pin.specifier).removeprefix("==")
            for pin in pins
            if pin.name == canonicalize_name(requirement.name)
            and (not pin.marker or pin.marker.evaluate(machine))
        ]
        assert len(locked) == 1 and locked[0] in requirement.specifier, (
            f"The lock has {locked} for {requirement}. Renew it, as CONTRIBUTING.md says."
        )


def test_the_documented_command_wrote_the_lock():
    command = (ROOT / "requirements.lock").read_text("utf-8").splitlines()[1].lstrip("# ")
    assert f"\n{command}\n" in (ROOT / "CONTRIBUTING.md").read_text("utf-8")


def test_the_citation_is_of_this_release():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text("utf-8"))
    assert [citation[key] for key in ("version", "license", "authors")] == [
        PROJECT[key] for key in ("version", "license", "authors")
    ]


@pytest.fixture(scope="module")
def start():
    return runpy.run_path(str(ROOT / "start.py"))


def test_start_takes_just_the_pythons_that_the_package_does(start):
    (major, first), (_, last) = start["SUPPORTED"][0], start["SUPPORTED"][-1]
    assert PROJECT["requires-python"] == f">={major}.{first},<{major}.{last + 1}"
    for minor in (first - 1, last + 1):
        with pytest.raises(SystemExit, match=f"Install Python {major}.{last}"):
            start["check_python"]((major, minor, 0))


@pytest.fixture
def clone(tmp_path):
    """A clone whose environment has pip and nothing else."""
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name in (".venv/bin/pip", "pyproject.toml", "requirements.lock"):
        (tmp_path / name).touch()
    return tmp_path


def test_start_installs_only_when_something_is_missing(start, clone, monkeypatch):
    commands, status, venv = [], [1], clone / ".venv"
    monkeypatch.setenv("FEDSIM_TORCH_INDEX", "")
    monkeypatch.setattr(subprocess, "call", lambda command, **_: commands.append(command[-1]) or status[0])
    with pytest.raises(SystemExit, match="pip could not"):
        start["set_up"](clone, venv, "")
    status[0] = 0
    for extra in ("", "", "[dev]", "[dev]", ""):
        start["set_up"](clone, venv, extra)
    for name in ("pyproject.toml", "requirements.lock"):
        (clone / name).write_text("changed")
        start["set_up"](clone, venv, "")
    assert commands == [".", ".", ".[dev]", ".", "."]


@pytest.mark.parametrize(
    ("platform", "gpu", "given", "index"),
    [
        ("linux", False, None, "/whl/cpu"),
        ("linux", True, None, None),
        ("linux", False, "", None),
        ("linux", True, "a mirror", "a mirror"),
        ("darwin", False, None, None),
    ],
)
def test_start_takes_the_cpu_build_of_torch_where_there_is_no_gpu(
    start, clone, monkeypatch, capsys, platform, gpu, given, index
):
    commands = []
    monkeypatch.delenv("FEDSIM_TORCH_INDEX", raising=False)
    with monkeypatch.context() as patch:
        if given is not None:
            patch.setenv("FEDSIM_TORCH_INDEX", given)
        patch.setattr(sys, "platform", platform)
        patch.setattr(shutil, "which", lambda name: gpu)
        patch.setattr(os.path, "exists", lambda path: False)
        # torch's index is out of reach, which must not stop the install.
        patch.setattr(subprocess, "call", lambda command, **_: commands.append(command) or "torch" in command)
        start["set_up"](clone, clone / ".venv", "")
    *for_torch, for_fedsim = (" ".join(command) for command in commands)
    assert for_fedsim.endswith("install -c requirements.lock -e .") and len(for_torch) == bool(index)
    if index:
        assert re.search(f"-c requirements.lock --index-url .*{index} .* torch torchvision$", for_torch[0])
        assert "so pip takes its usual build" in capsys.readouterr().err
