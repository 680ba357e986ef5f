"""Fits NIST's nonlinear regression problems from both of their starts, with each minimiser.

The problems are the Statistical Reference Datasets of the United States' National Institute of
Standards and Technology. Pass the folder that holds their .dat files.
"""

import argparse
import ast
import operator
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.helpers.minimisers import MINIMISERS

OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}
FUNCTIONS = {"exp": jnp.exp, "cos": jnp.cos, "sin": jnp.sin, "arctan": jnp.arctan}


def evaluate(node, names):
    """The value of a model's formula. It runs nothing from the file but arithmetic."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return names[name]
        case ast.UnaryOp(op, operand):
            return OPERATORS[type(op)](evaluate(operand, names))
        case ast.BinOp(left, op, right):
            return OPERATORS[type(op)](evaluate(left, names), evaluate(right, names))
        case ast.Call(ast.Name(name), [argument]):
            return FUNCTIONS[name](evaluate(argument, names))
    raise ValueError(f"A model cannot hold {ast.unparse(node)}.")


class Problem(NamedTuple):
    name: str
    model: ast.expr
    starts: np.ndarray
    least: float  # the certified sum of squares
    columns: dict[str, np.ndarray]

    def residuals(self, w):
        names = {name: jnp.asarray(x, w.dtype) for name, x in self.columns.items()}
        names |= {f"b{index + 1}": w[index] for index in range(len(w))} | {"pi": np.pi}
        return evaluate(self.model, names) - names["y"]

    def is_right(self, w, dtype):
        """Whether the loss, in float64, is within 0.1% of the certified one.

        The second answer also allows for errors of two roundings in each datum, in `dtype`. That
        matters only for Lanczos1, and in float32 Lanczos2, whose residuals are about that small.
        """
        with jax.enable_x64(True):
            loss = float(jnp.sum(self.residuals(jnp.asarray(np.float64(w))) ** 2))
        rounding = np.sum((2 * float(np.finfo(dtype).eps) * self.columns["y"]) ** 2)
        return loss <= 1.001 * self.least, loss <= 1.001 * self.least + rounding


def read(path):
    text = path.read_text()
    target, formula = re.search(r"^\s*(y|log\[y\])\s*=(.*?)\+\s*e\s*$", text, re.M | re.S).groups()
    formula = " ".join(formula.replace("[", "(").replace("]", ")").split())
    header, *rows = text.rpartition("Data:")[2].strip().splitlines()
    columns = dict(zip(header.split(), np.loadtxt(rows).T, strict=True))
    if target != "y":
        columns["y"] = np.log(columns["y"])
    starts = np.float64(re.findall(r"^\s*b\d+\s*=\s*(\S+)\s+(\S+)", text, re.M)).T
    least = float(re.search(r"Residual Sum of Squares:\s*(\S+)", text)[1])
    return Problem(path.stem, ast.parse(formula, mode="eval").body, starts, least, columns)


def starts_of(problem, moved):
    """NIST's two starts, or else `moved` copies of each with every parameter moved by up to 20%."""
    if not moved:
        return problem.starts
    starts = np.repeat(problem.starts, moved, axis=0)
    return starts * np.random.default_rng(0).uniform(0.8, 1.2, starts.shape)


def score(minimiser, problems, dtype, moved=0, verbose=False):
    """The runs that are right, that say so too, that claim falsely, and the median steps."""
    rows = []
    for problem in problems:
        for index, start in enumerate(starts_of(problem, moved)):
            with jax.enable_x64(dtype == "float64"), warnings.catch_warnings(action="ignore"):
                w, says, steps = minimiser(problem.residuals, jnp.asarray(start, dtype))
            rows.append((*problem.is_right(w, dtype), bool(says), int(steps)))
            if verbose and not (rows[-1][1] and says):
                print(f"  {problem.name}, start {index + 1}: right {rows[-1][1]}, says so {says}")
        jax.clear_caches()
    strictly, right, says, steps = np.array(rows).T
    median = f"{np.median(steps[right == 1]):.0f}" if right.any() else ""
    return f"{right.sum()} ({strictly.sum()})", (right & says).sum(), (says > right).sum(), median


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="only the minimisers that match this pattern")
    parser.add_argument("--dtypes", nargs="+", default=["float64", "float32"])
    parser.add_argument("--moved", type=int, default=0, help="this many starts near each of NIST's")
    parser.add_argument("--verbose", action="store_true", help="name each run that is not both")
    options = parser.parse_args()
    problems = [read(path) for path in sorted(options.folder.glob("*.dat"))]
    if not problems:
        parser.error(f"{options.folder} holds no .dat files.")
    for dtype in options.dtypes:
        print(f"\n{2 * len(problems) * max(options.moved, 1)} runs in {dtype}\n")
        print(
            "| Minimiser | Right (with no allowance) | And says so | False claims | Median steps |"
        )
        print("|---|--:|--:|--:|--:|")
        for name, minimiser in MINIMISERS.items():
            if re.search(options.only, name):
                cells = score(minimiser, problems, dtype, options.moved, options.verbose)
                print(f"| {name} | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
