"""Lists of numbers written as arithmetic, such as `[1, 2**(1/3)]`, worked out without running any code."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

_LONGEST = 500
_OPERATIONS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,  # on floats, so a huge power overflows at once
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def work_out(value: Any) -> Any:
    """A text as a list of numbers, or a list with each of its texts as a number. Anything else stays as it is."""
    if isinstance(value, list | tuple):
        return [number for item in value for number in (work_out(item) if isinstance(item, str) else [item])]
    if not isinstance(value, str):
        return value
    if len(value) > _LONGEST:
        raise ValueError(f"is too long: a list of numbers may have {_LONGEST} characters")
    try:
        tree = ast.parse(value.strip(), mode="eval").body
        return [_number(node) for node in (tree.elts if isinstance(tree, ast.List | ast.Tuple) else [tree])]
    except (OverflowError, ZeroDivisionError):
        raise ValueError(f'"{value}" gives a number that is too large, or divides by zero') from None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(f'should be real numbers, brackets and + - * / ** only, not "{value}"') from None


def _number(node: ast.expr) -> float:
    match node:
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            return float(number)
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATIONS:
            return _OPERATIONS[type(sign)](_number(operand))
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATIONS:
            return _OPERATIONS[type(operation)](_number(left), _number(right))
    raise ValueError(node)
