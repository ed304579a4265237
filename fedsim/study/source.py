"""Digests of what source code does, whatever its comments, docstrings, layout and error messages."""

import ast
import functools
import hashlib
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from fedsim.errors import StoreError
from fedsim.store.records import read_record, write_record

ROOT = Path(__file__).parents[1]
# All other code counts, so that a new module can only cause a needless rerun, and never a stale result.
_DECIDES_NOTHING = (
    "__init__.py",
    "__main__.py",
    "cli/",
    "conf/",
    "data/builtin/download.py",
    "errors.py",
    "report/",
    "results.py",
    "runtime/helpers.py",
    "runtime/lifetime.py",
    "runtime/progress.py",
    "store/checksums.py",
    "store/folder.py",
    "store/upgrade.py",
    "study/fingerprint.py",
    "study/rerun.py",
    "study/source.py",
    "study/validate.py",
    "study/sweep.py",
)


def _is_text(node: object) -> bool:
    """Say whether a statement is a bare constant, such as a docstring."""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _outline(node: object) -> object:
    """Reduce a syntax tree to nested lists, without docstrings and error messages.

    Unlike `ast.dump`, it leaves out empty fields, of which a later Python has more.
    """
    if isinstance(node, list):
        return [_outline(child) for child in node if not _is_text(child)]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.JoinedStr):  # Python 3.12.1 puts an empty text after a nested field.
        node = ast.JoinedStr([part for part in node.values if getattr(part, "value", None) != ""])
    if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
        raised = getattr(node.exc.func, "id", "")
        if raised.endswith("Error"):
            return ["Raise", raised]
    fields = ((name, getattr(node, name, None)) for name in node._fields if name != "ctx")
    return [type(node).__name__, *((name, _outline(child)) for name, child in fields if child)]


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def code_digest(tree: ast.AST) -> str:
    """Digest what a module's code does."""
    return digest_of(_outline(tree))


@functools.cache
def _file_digests() -> dict[str, str]:
    """Digest the code of each of fedsim's files, with a cache on disk."""
    sources = {path.relative_to(ROOT).as_posix(): path.read_bytes() for path in ROOT.rglob("*.py")}
    texts = {name: hashlib.sha256(sources[name]).hexdigest() for name in sorted(sources)}
    # Parsing takes about a second, so its results are kept beside Python's own.
    cache_file, known = ROOT / "__pycache__" / "code.safetensors", {}
    with suppress(StoreError):
        known = read_record(cache_file).get(texts["study/source.py"], {})
    digests = {text: known.get(text) or code_digest(ast.parse(sources[name])) for name, text in texts.items()}
    if digests != known:
        with suppress(StoreError):
            write_record(cache_file, {texts["study/source.py"]: digests})
    return {name: digests[text] for name, text in texts.items()}


@functools.cache
def deciding_code() -> dict[str, str]:
    """Digest each of fedsim's packages, as far as it decides results."""
    packages = defaultdict(list)
    for name, digest in _file_digests().items():
        if not name.startswith(_DECIDES_NOTHING):
            packages[name.partition("/")[0].removesuffix(".py")].append((name, digest))
    return {package: digest_of(files) for package, files in packages.items()}


def fedsim_digest() -> str:
    """Digest all of fedsim's code that decides results."""
    return digest_of(deciding_code())


@functools.cache
def report_digest() -> str:
    """Digest the report's code and templates."""
    code = [digest for name, digest in _file_digests().items() if name.startswith("report/")]
    return digest_of(code, [path.read_text("utf-8") for path in sorted(ROOT.glob("report/**/*.html"))])
