"""VNN-LIB, the format of the verification competition: the inputs and outputs that must not occur."""

import itertools
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np

from nnarmor.base import limits
from nnarmor.base.errors import InputError
from nnarmor.base.files import PathLike, existing, refuse_placeholder
from nnarmor.formats.tables import read_text

Tree = str | list["Tree"]
Sum = dict[str, Fraction]  # each variable's coefficient; the constant is under ""

_VARIABLE = re.compile(r"([XY])_(0|[1-9]\d{0,8})")
_NUMBER = re.compile(r"[-+]?(\d{1,400}\.?\d{0,400}|\.\d{1,400})(E[-+]?\d{1,3})?")
_COMPARISONS = {"<=": (1, False), "<": (1, True), ">=": (-1, False), ">": (-1, True)}


@dataclass(frozen=True)
class Case:
    """A box of inputs. An output is unsafe if it meets all the rows of one clause: rows @ y <= limits."""

    low: np.ndarray
    high: np.ndarray
    rows: np.ndarray
    limits: np.ndarray
    strict: np.ndarray  # where it is < and not <=
    clauses: np.ndarray  # (clauses, rows), true where a clause has the row

    def is_unsafe(self, y: np.ndarray) -> bool:
        found = self.rows @ y.astype(np.float64)
        met = np.where(self.strict, found < self.limits, found <= self.limits)
        return bool((met | ~self.clauses).all(1).any())


@dataclass(frozen=True)
class _Atom:
    """Σ terms <= limit."""

    terms: tuple[tuple[str, Fraction], ...]
    limit: Fraction
    strict: bool


class _BadError(Exception):
    pass


def _trees(text: str) -> list[Tree]:
    stack: list[list[Tree]] = [[]]
    for token in re.findall(r"[()]|[^\s()]+", re.sub(r";[^\n]*", "", text).upper()):
        if token == "(":
            stack.append([])
            if len(stack) > limits.VNNLIB_DEPTH:
                raise _BadError(f"its brackets nest past the limit of {limits.VNNLIB_DEPTH}")
        elif token != ")":
            stack[-1].append(token)
        elif len(stack) == 1:
            raise _BadError("it closes a bracket that is not open")
        else:
            last = stack.pop()
            stack[-1].append(last)
    if len(stack) > 1:
        raise _BadError("it ends inside a bracket, so it may be truncated")
    return stack[0]


def _show(tree: Tree) -> str:
    return (tree if isinstance(tree, str) else f"({' '.join(map(_show, tree[:4]))})")[:60]


def _added(*parts: tuple[Fraction | int, Sum]) -> Sum:
    total: Sum = defaultdict(Fraction)
    for factor, part in parts:
        for name, coefficient in part.items():
            total[name] += factor * coefficient
    return total


def _sum(tree: Tree, declared: set[str]) -> Sum:
    if isinstance(tree, str):
        if _NUMBER.fullmatch(tree) and math.isfinite(float(tree)):
            return {"": Fraction(tree)}
        if tree in declared:
            return {tree: Fraction(1)}
        comma = ", and has a decimal comma" * bool(re.fullmatch(r"-?\d+,\d+", tree))
        raise _BadError(f"{tree[:40]} is neither a number nor a declared variable{comma}")
    head, parts = tree[0] if tree else "", [_sum(part, declared) for part in tree[1:]]
    if head in ("+", "-") and parts:
        signs = [1 if head == "+" or (i == 0 and len(parts) > 1) else -1 for i in range(len(parts))]
        return _added(*zip(signs, parts, strict=True))
    if head in ("*", "/") and len(parts) == 2:
        for number, other in (parts[::-1], parts)[: 1 + (head == "*")]:
            if number.keys() == {""} and (head == "*" or number[""]):
                return _added((number[""] if head == "*" else 1 / number[""], other))
    raise _BadError(f"{_show(tree)} is not a linear expression")


def _product(choices: list[list[list[_Atom]]]) -> list[list[_Atom]]:
    if math.prod(map(len, choices)) > limits.VNNLIB_CLAUSES:
        raise _BadError(f"its disjunctions multiply out to over {limits.VNNLIB_CLAUSES:,} clauses")
    return [[atom for part in parts for atom in part] for parts in itertools.product(*choices)]


def _clauses(tree: Tree, declared: set[str], negated: bool = False) -> list[list[_Atom]]:
    """A formula as alternatives, each a list of atoms that hold together."""
    head, rest = (tree[0], tree[1:]) if isinstance(tree, list) and tree else ("", [])
    if head == "NOT" and len(rest) == 1:
        return _clauses(rest[0], declared, not negated)
    if head in ("=", "==") and len(rest) == 2:
        return _clauses(["AND", ["<=", *rest], [">=", *rest]], declared, negated)
    if head in ("AND", "OR") and rest:
        parts = [_clauses(part, declared, negated) for part in rest]
        return _product(parts) if (head == "AND") != negated else [c for part in parts for c in part]
    if not isinstance(head, str) or head not in _COMPARISONS or len(rest) != 2:
        raise _BadError(f"{_show(tree)} is not a comparison, and, or or not")
    sign, strict = _COMPARISONS[head]
    sign = -sign if negated else sign
    total = _added((sign, _sum(rest[0], declared)), (-sign, _sum(rest[1], declared)))
    terms = tuple(sorted((name, factor) for name, factor in total.items() if name and factor))
    if len(terms) > 1 and terms[0][0][0] == "X":
        raise _BadError(f"{_show(tree)} ties an input to another variable, and inputs must form boxes")
    return [[_Atom(terms, -total[""], strict != negated)]]


def _is_input(atom: _Atom) -> bool:
    return bool(atom.terms) and atom.terms[0][0][0] == "X"


def _narrowed(box: np.ndarray, atoms: list[_Atom]) -> np.ndarray:
    box = box.copy()
    for atom in filter(_is_input, atoms):
        [(name, factor)] = atom.terms
        end, side, index = float(atom.limit / factor), int(factor > 0), int(name[2:])
        end = math.nextafter(end, -math.inf if side else math.inf) if atom.strict else end
        box[side, index] = (min if side else max)(box[side, index], end)
    return box


def _case(box: np.ndarray, clauses: list[list[_Atom]], outputs: int) -> Case:
    if not np.isfinite(box).all():
        raise _BadError(f"X_{np.flatnonzero(~np.isfinite(box).all(0))[0]} needs a lower and an upper bound")
    always = _Atom((), Fraction(0), False)
    atoms = {atom: i for i, atom in enumerate(dict.fromkeys(a for c in clauses for a in c or [always]))}
    if len(atoms) * max(outputs, len(clauses)) > 2**28:
        raise _BadError("it has too many constraints on the outputs")
    rows, member = np.zeros((len(atoms), outputs)), np.zeros((len(clauses), len(atoms)), bool)
    for atom, row in atoms.items():
        for name, factor in atom.terms:
            rows[row, int(name[2:])] = factor
    for index, clause in enumerate(clauses):
        member[index, [atoms[atom] for atom in clause or [always]]] = True
    ends, strict = np.array([float(atom.limit) for atom in atoms]), np.array([atom.strict for atom in atoms])
    return Case(box[0], box[1], rows, ends, strict, member)


def _cases(trees: list[Tree], inputs: int, outputs: int) -> list[Case]:
    declared: set[str] = set()
    asserted = []
    for tree in trees:
        head = tree[0] if isinstance(tree, list) and tree else None
        if head == "DECLARE-CONST" and len(tree) == 3 and _VARIABLE.fullmatch(str(tree[1])):
            declared.add(str(tree[1]))
        elif head == "ASSERT" and len(tree) == 2:
            asserted.append(_clauses(tree[1], declared))
        elif head not in ("CHECK-SAT", "GET-MODEL", "SET-LOGIC", "SET-INFO", "EXIT"):
            raise _BadError(f"{_show(tree)} is not an assertion, or a declaration of X_n or Y_n")
    counts = [sum(name[0] == kind for name in declared) for kind in "XY"]
    if counts != [inputs, outputs] or any(int(name[2:]) >= counts[name[0] == "Y"] for name in declared):
        raise _BadError(
            f"it declares {counts[0]} inputs and {counts[1]} outputs, and the model has X_0 to "
            f"X_{inputs - 1} and Y_0 to Y_{outputs - 1}"
        )
    common = [atom for clauses in asserted if len(clauses) == 1 for atom in clauses[0]]
    whole = _narrowed(np.array([[-np.inf], [np.inf]]).repeat(inputs, 1), common)
    common = [atom for atom in common if not _is_input(atom)]
    by_box: dict[tuple[_Atom, ...], list[list[_Atom]]] = defaultdict(list)
    for clause in _product([clauses for clauses in asserted if len(clauses) > 1]):
        by_box[tuple(filter(_is_input, clause))].append(common + [a for a in clause if not _is_input(a)])
    if len(by_box) * inputs > 2**27:
        raise _BadError("it has too many boxes of inputs")
    cases = [_case(_narrowed(whole, list(atoms)), clauses, outputs) for atoms, clauses in by_box.items()]
    cases = [case for case in cases if (case.low <= case.high).all()]
    if not cases:
        raise _BadError("no input meets its bounds, so it would hold for any model")
    return cases


def read_vnnlib(source: PathLike, inputs: int, outputs: int) -> list[Case]:
    """For a model with this many input and output elements."""
    path: Path = existing(source, "property file")
    if not path.is_file() or path.stat().st_size > limits.VNNLIB_BYTES:
        raise InputError(f"{path} is not a file of at most {limits.VNNLIB_BYTES:,} bytes: check the path.")
    refuse_placeholder(path)
    if path.suffix == ".gz":
        raise InputError(f"{path} is compressed: unpack it with gunzip.")
    try:
        return _cases(_trees(read_text(path)), inputs, outputs)
    except (_BadError, OverflowError) as error:
        raise InputError(f"{path} cannot be used, because {error}: correct the file.") from error


def result_text(verdict: str, timed_out: bool, x: np.ndarray | None, y: np.ndarray | None) -> str:
    """The competition's result file."""
    if x is None or y is None:
        return ("unsat" if verdict == "holds" else "timeout" if timed_out else "unknown") + "\n"
    pairs = [f"({k}_{i} {float(v)!r})" for k, values in (("X", x), ("Y", y)) for i, v in enumerate(values)]
    return "sat\n(" + "\n ".join(pairs) + ")\n"
