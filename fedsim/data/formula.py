"""A model's formula, as formulaic reads it. None of it is run as code.

formulaic splits it into terms and factors. Each factor is then read from its syntax tree, which may hold only
columns, numbers, operators and the functions listed here.
"""

import ast
import keyword
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.tables.cells import as_text, canonical, key_of
from fedsim.errors import SettingsError

MOST_CHARACTERS, MOST_TERMS, MOST_FACTORS, MOST_KNOTS = 10_000, 1_000, 4, 20
_FUNCTIONS: dict[str, tuple[Any, int]] = {
    **{
        name: (getattr(np, name), 1)
        for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "arcsinh")
    },
    **{name: (getattr(np, name), 2) for name in ("minimum", "maximum")},
    "clip": (np.clip, 3),
    "I": (np.positive, 1),
}
"""With the number of their arguments."""
_WITHOUT_NP = ("log", "log2", "log10", "exp", "I")
_OPERATORS: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.BitAnd: np.logical_and,
    ast.BitOr: np.logical_or,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
_ADVICE = {
    "center": "Subtract a round number, as in I(age - 60).",
    "scale": "Write the numbers, as in I((age - 60) / 10).",
    "standardize": "Write the numbers, as in I((age - 60) / 10).",
    "poly": "Write the powers, as in age + I(age**2).",
}
_SPLINE_ADVICE = "For a natural spline write cr(age, df=4)."
_CATEGORY_ADVICE = "For categories write C(stage), or with a reference C(stage, Treatment('I'))."
_IN_OTHER_PROGRAMS = {
    **dict.fromkeys(("ns", "rcs", "s", "pspline"), _SPLINE_ADVICE),
    **dict.fromkeys(("factor", "as.factor", "relevel"), _CATEGORY_ADVICE),
    "strata": "Each site has an intercept by default (model.site_effect).",
}
_ALLOWED = f"It may use C, bs, cr, {', '.join(_FUNCTIONS)}, numbers, arithmetic and comparisons."
_SPLINE_KEYS = ("df", "knots", "lower_bound", "upper_bound", "extrapolation")


@dataclass(frozen=True)
class Spline:
    """A spline's basis: `natural` cubic, or B-splines of a `degree`. What is None is still to be chosen."""

    natural: bool
    degree: int
    inner_count: int
    inner: tuple[float, ...] | None
    lower: float | None
    upper: float | None

    def basis(self, x: np.ndarray, knots: tuple[float, ...]) -> np.ndarray:
        """Evaluate the basis, (rows, columns). `knots` has the two outer ones too, and it extends beyond."""
        from formulaic.transforms import basis_spline, natural_cubic_spline

        keys = {"knots": list(knots[1:-1]), "lower_bound": knots[0], "upper_bound": knots[-1], "_state": {}}
        if self.natural:
            columns = natural_cubic_spline(x, **keys)
        else:
            columns = basis_spline(x, degree=self.degree, extrapolation="extend", **keys)
        return np.column_stack([np.broadcast_to(column, x.shape) for column in columns.values()])

    def width(self, knots: tuple[float, ...]) -> int:
        return len(knots) if self.natural else len(knots) - 2 + self.degree


@dataclass(frozen=True)
class Factor:
    """A column, or a function of `columns`, that a term multiplies with others.

    A column that is `categorical` by `C(...)` may name its `reference`, by its key. `expression` is what is
    computed from the columns, or what a `spline` is of.
    """

    name: str
    columns: tuple[str, ...]
    categorical: bool = False
    reference: str | None = None
    expression: ast.expr | None = field(default=None, compare=False)
    spline: Spline | None = None

    @property
    def is_of_one_column(self) -> bool:
        """Whether its expression is a bare column, as in a spline of age."""
        return self.expression is not None and _column(self.expression) is not None

    @property
    def is_comparison(self) -> bool:
        """Whether its expression is 0 or 1, as I(age >= 65) is."""
        match self.expression:
            case ast.Call(ast.Name("I"), [node]) | node:
                return isinstance(node, ast.Compare) or isinstance(
                    getattr(node, "op", None), ast.BitAnd | ast.BitOr
                )

    def values(self, numbers: Callable[[str], np.ndarray]) -> np.ndarray:
        """Compute the expression from the columns' `numbers`. Where it has no value, it is not finite."""
        assert self.expression is not None
        with np.errstate(all="ignore"):
            return np.asarray(_evaluated(self.expression, numbers), np.float64)

    def written(self, knots: tuple[float, ...]) -> str:
        """Write a computed factor for formulaic, with a spline's knots spelt out."""
        assert self.expression is not None
        if self.spline is None:
            return self.name
        fixed = f"knots={list(knots[1:-1])}, lower_bound={knots[0]}, upper_bound={knots[-1]}"
        if not self.spline.natural:
            fixed += f", degree={self.spline.degree}, extrapolation='extend'"
        return f"{self.name[:-1]}, {fixed})"


@dataclass(frozen=True)
class Formula:
    """A formula's terms, in formulaic's order. The intercept is always there, and is not among them."""

    terms: tuple[tuple[Factor, ...], ...]

    @property
    def factors(self) -> list[Factor]:
        return list(dict.fromkeys(factor for term in self.terms for factor in term))

    @property
    def columns(self) -> list[str]:
        return list({canonical(name): name for factor in self.factors for name in factor.columns}.values())

    @property
    def categories(self) -> list[str]:
        """The columns that `C(...)` makes categories."""
        return [factor.columns[0] for factor in self.factors if factor.categorical]

    @property
    def curved(self) -> list[str]:
        """The columns whose effect is not one slope: those in a spline, an expression or an interaction."""
        in_terms = (factor for term in self.terms for factor in term if len(term) > 1 or factor.expression)
        return list(dict.fromkeys(name for factor in in_terms for name in factor.columns))

    def only_expression(self, column: str) -> Factor | None:
        """Find the expression of this column alone, such as log(crp), if it enters in no other way."""
        uses = [factor for factor in self.factors if canonical(column) in map(canonical, factor.columns)]
        match uses:
            case [Factor(columns=[_], expression=ast.expr(), spline=None) as factor]:
                return factor
        return None


def quoted(name: str) -> str:
    """Write a column's name as a formula needs it."""
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"`{name}`"


@lru_cache(maxsize=16)
def parse_formula(text: str) -> Formula:
    """Read a formula's right-hand side, or raise a `SettingsError` that says what is wrong with it."""
    from formulaic.errors import FormulaicError

    try:
        terms = [[_factor(factor) for factor in term] for term in _split(text)]
        factors = _one_for_each_name(factor for term in terms for factor in term)
    except SyntaxError as error:
        raise SettingsError(
            f"model.formula cannot be used, at {(error.text or text).strip()[:60]}. Put an unusual column's "
            "name in backticks, as in C(`class`), and a category in straight quotes."
        ) from None
    except (FormulaicError, ValueError, TypeError, OverflowError, RecursionError) as error:
        cause = str(error).splitlines()[0] if str(error) else "It is nested too deeply."
        raise SettingsError(f"model.formula cannot be used. {cause}") from None
    unique = (tuple(dict.fromkeys(factors[_identity(factor)] for factor in term)) for term in terms)
    return Formula(tuple({frozenset(term): term for term in unique}.values()))


def _split(text: str) -> list[Any]:
    """Have formulaic split a formula into terms of factors, which it does not evaluate."""
    import formulaic
    from formulaic.parser import DefaultFormulaParser

    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"It is longer than the limit of {MOST_CHARACTERS:,} characters.")
    text = text.strip().removeprefix("~")
    if "~" in re.sub("`[^`]*`", "", text):
        raise ValueError("Give only what follows the ~. The outcome is dataset.target.")
    if _most_terms(DefaultFormulaParser().get_ast(text)) > MOST_TERMS:
        raise ValueError(f"It has more than the limit of {MOST_TERMS:,} terms.")
    terms = [term.factors for term in formulaic.SimpleFormula(formulaic.Formula(text))]
    if not terms or [factor.expr for factor in terms[0]] != ["1"]:
        raise ValueError("The model always has an intercept. Leave out the 0 or the -1.")
    if len(terms) == 1:
        raise ValueError("It names no column.")
    if max(map(len, terms)) > MOST_FACTORS:
        raise ValueError(f"An interaction may have at most {MOST_FACTORS} factors.")
    return terms[1:]


def _most_terms(node: Any) -> float:
    """Bound the number of terms that formulaic would make, since a short formula can make billions."""
    total = 0.0
    while getattr(node, "args", None) and node.operator.symbol in ("+", "-"):  # a long sum, without recursion
        node, *others = node.args
        total += sum(map(_most_terms, others))
    if not hasattr(node, "args"):
        return total + 1
    symbol, counts = node.operator.symbol, [_most_terms(argument) for argument in node.args]
    if symbol == ".":
        raise ValueError("It cannot take a dot. For all columns, leave model.formula out.")
    if symbol in ("*", "/") and any(re.fullmatch(r"[\d.]+", str(argument)) for argument in node.args):
        raise ValueError("Put arithmetic inside I(...), as in I(age / 10).")
    if symbol == "|":
        raise ValueError("It cannot take a |. Each site has an intercept by default (model.site_effect).")
    if symbol in ("**", "^"):
        power = str(node.args[1])
        if not power.isdecimal() or not 1 <= int(power) <= MOST_FACTORS:
            raise ValueError(f"A power of terms must be a whole number from 1 to {MOST_FACTORS}.")
        if counts[0] == 1:  # formulaic and R would take age**2 as age, without a word.
            raise ValueError(f"Put a column's power inside I(...), as in I(age**{power}).")
        return total + sum(math.comb(int(counts[0]), size + 1) for size in range(int(power)))
    return total + math.prod(counts) + (0 if symbol == ":" else sum(counts))


def _identity(factor: Factor) -> str:
    return factor.name if factor.expression else canonical(factor.name)


def _one_for_each_name(factors: Iterator[Factor]) -> dict[str, Factor]:
    """Merge the mentions of a factor: `C(sex, ...)` in one term holds for a bare `sex` in another."""
    merged: dict[str, Factor] = {}
    for factor in factors:
        first = merged.setdefault(_identity(factor), factor)
        if first.spline != factor.spline or len({first.reference, factor.reference} - {None}) > 1:
            raise ValueError(f"It has '{factor.name}' twice, with different arguments.")
        merged[_identity(factor)] = replace(
            first,
            categorical=first.categorical or factor.categorical,
            reference=first.reference or factor.reference,
        )
    return merged


def _factor(parsed: Any) -> Factor:
    """Read one of formulaic's factors."""
    text, method = parsed.expr, parsed.eval_method.value
    if method == "lookup":
        return Factor(text, (text,))
    if method == "literal":
        raise ValueError(f"{text} is no column. Put arithmetic inside I(...), as in I(age / 10).")
    tree = ast.parse(re.sub("`([^`]*)`", lambda match: f"Q({match[1]!r})", text), mode="eval").body
    if name := _column(tree):
        return Factor(name, (name,))
    function = _dotted(tree.func) if isinstance(tree, ast.Call) else None
    if isinstance(tree, ast.Call) and function == "C":
        return _category(tree)
    if isinstance(tree, ast.Call) and function in ("bs", "cr", "cs") and tree.args:
        spline, inner = _spline(tree, function), _computed(tree.args[0])
        name = f"{'cr' if spline.natural else 'bs'}({_written(tree.args[0])})"
        return replace(inner, name=name, spline=spline)
    return _computed(tree)


def _computed(tree: ast.expr) -> Factor:
    """Make the factor of an expression, after trying it on no rows."""
    columns: list[str] = []

    def note(name: str) -> np.ndarray:
        columns.append(name)
        return np.zeros(0)

    with np.errstate(all="ignore"):
        _evaluated(tree, note)
    name = _written(tree) if isinstance(tree, ast.Call) else f"I({_written(tree)})"
    if not columns:
        raise ValueError(f"{name} names no column.")
    return Factor(name, tuple(dict.fromkeys(columns)), expression=tree)


def _dotted(node: ast.expr) -> str | None:
    """Read a name that may hold dots, as `ph.ecog` and `np.log` do."""
    if isinstance(node, ast.Attribute) and (before := _dotted(node.value)):
        return f"{before}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _column(node: ast.expr) -> str | None:
    """Read a column's name, bare or as `Q("a name")`."""
    match node:
        case ast.Call(ast.Name("Q"), [ast.Constant(str(name))], []):
            return name
    return _dotted(node)


def _evaluated(node: ast.expr, numbers: Callable[[str], np.ndarray]) -> Any:
    """Compute an expression of columns. Anything that is not listed is a `ValueError`."""
    if name := _column(node):
        return numbers(name)
    match node:
        case ast.Constant(int() | float() as value):
            return np.float64(value)
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluated(operand, numbers)
        case ast.BinOp(op=ast.BitXor()):
            raise ValueError("Write a power with **, as in I(age**2).")
        case ast.Constant(str()):
            raise ValueError(
                f"An expression takes only numbers. {_CATEGORY_ADVICE} dataset.recode merges them."
            )
        case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
            if type(operator) in _OPERATORS:
                return 1.0 * _OPERATORS[type(operator)](_evaluated(left, numbers), _evaluated(right, numbers))
        case ast.Call(called, arguments, keywords):
            name = (_dotted(called) or "").removeprefix("np.")
            if name in _ADVICE:
                raise ValueError(f"{name}() would differ from site to site. {_ADVICE[name]}")
            if name in _IN_OTHER_PROGRAMS:
                raise ValueError(f"It cannot take {name}(). {_IN_OTHER_PROGRAMS[name]}")
            if name in _FUNCTIONS and len(arguments) == _FUNCTIONS[name][1] and not keywords:
                return _FUNCTIONS[name][0](*(_evaluated(argument, numbers) for argument in arguments))
    raise ValueError(f"It cannot take {ast.unparse(node)[:60]}. {_ALLOWED}")


class _ForFormulaic(ast.NodeTransformer):
    """Spells a checked expression's columns and functions so that formulaic can evaluate it too."""

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.expr) and (name := _column(node)):
            return ast.Name(quoted(name))
        if isinstance(node, ast.Call):
            function = str(_dotted(node.func)).removeprefix("np.")
            called = ast.Name(function if function in _WITHOUT_NP else f"np.{function}")
            return ast.Call(called, [self.visit(argument) for argument in node.args], [])
        return self.generic_visit(node)


def _written(tree: ast.expr) -> str:
    return ast.unparse(_ForFormulaic().visit(ast.parse(ast.unparse(tree), mode="eval").body))


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ValueError(f"{ast.unparse(node)[:60]} must be a plain value. Put a word in quotes.") from None


def _category(call: ast.Call) -> Factor:
    """Read `C(column)`, whose reference `Treatment(...)`, `contr.treatment(...)` or `levels` may name."""
    if not call.args or not (name := _column(call.args[0])):
        raise ValueError("C() takes a column, as in C(stage).")
    given = dict(zip(("contrasts",), call.args[1:2], strict=False))
    given |= {str(argument.arg): argument.value for argument in call.keywords}
    if len(call.args) > 2 or given.keys() - {"contrasts", "levels"}:
        raise ValueError("C() takes a column, its contrasts and its levels.")
    levels = list(_literal(given["levels"])) if "levels" in given else []
    if contrasts := given.get("contrasts"):
        called = contrasts.func if isinstance(contrasts, ast.Call) else contrasts
        if _dotted(called) not in ("Treatment", "contr.treatment"):
            raise ValueError("Categories are set against a reference, as in C(stage, Treatment('I')).")
        if isinstance(contrasts, ast.Call):
            named = [*contrasts.args, *(argument.value for argument in contrasts.keywords)]
            levels = [*map(_literal, named), *levels]
    return Factor(name, (name,), True, key_of(as_text(levels[0])) if levels else None)


def _spline(call: ast.Call, function: str) -> Spline:
    """Read the arguments of `bs` or `cr`."""
    natural = function != "bs"
    known = (*_SPLINE_KEYS, "constraints" if natural else "degree")
    given = dict(zip(("df",), map(_literal, call.args[1:2]), strict=False))
    given |= {str(argument.arg): _literal(argument.value) for argument in call.keywords}
    if len(call.args) > 2 or given.keys() - {*known}:
        raise ValueError(f"{function}() takes a column, and {', '.join(known)}.")
    if given.get("extrapolation", "extend") != "extend" or given.get("constraints", "center") != "center":
        raise ValueError("A spline can only have extrapolation='extend', and constraints='center'.")
    degree, df, inner = given.get("degree", 3), given.get("df"), given.get("knots")
    if degree not in (1, 2, 3) or isinstance(degree, float):
        raise ValueError("A spline's degree must be 1, 2 or 3.")
    if (df is not None and inner is not None) or (natural and df is None and inner is None):
        raise ValueError(f"Give {function}() either df or knots.")
    least = 2 - ("constraints" in given) if natural else degree
    if df is None:
        inner = tuple(sorted({float(knot) for knot in inner or ()}))
    elif not isinstance(df, int) or df < least + natural:
        raise ValueError(f"This spline's df must be a whole number of at least {least + natural}.")
    count = len(inner or ()) if df is None else df - least
    if natural and not count:
        raise ValueError("A natural spline needs an inner knot.")
    lower, upper = (None if given.get(key) is None else float(given[key]) for key in _SPLINE_KEYS[2:4])
    stated = [knot for knot in (lower, *(inner or ()), upper) if knot is not None]
    if count > MOST_KNOTS or not np.isfinite(stated).all() or (np.diff(stated) <= 0).any():
        raise ValueError(f"A spline takes at most {MOST_KNOTS} finite knots, which lie between its bounds.")
    return Spline(natural, degree, count, inner if count else (), lower, upper)


def codings(formula: Formula, categorical: Mapping[Factor, bool]) -> list[list[list[tuple[Factor, bool]]]]:
    """Ask formulaic how to code each term: as products of factors, each with or without its reference.

    It sees only stand-ins for the factors. The flag says that a category's reference is left out.
    """
    import formulaic

    stand_ins = {f"f{place}": factor for place, factor in enumerate(formula.factors)}
    names = {factor: name for name, factor in stand_ins.items()}
    frame = pd.DataFrame(
        {name: pd.Categorical(["a", "b"]) if categorical[f] else [0.0, 1.0] for name, f in stand_ins.items()}
    )
    terms = ["1", *(":".join(names[factor] for factor in term) for term in formula.terms)]
    structure = formulaic.model_matrix(terms, frame).model_spec.structure
    return [
        [[(stand_ins[part.factor.expr], part.reduced) for part in product.factors] for product in coded]
        for _, coded, _ in structure[1:]
    ]
