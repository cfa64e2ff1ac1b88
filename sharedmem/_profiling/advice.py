"""How to make a line cheaper. It is a guess from the line's text, and changes no figure.

A fix is a sentence. Its code follows on lines of their own, each with where it goes.
"""

import ast
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .events import Line


def with_code(sentence: str, in_the_loop: str, *before_it: str, on_lines: dict[int, str] | None = None) -> str:
    """Return a fix. Its code `on_lines` takes the place of those lines."""
    pieces = [("before the loop:", code) for code in before_it]
    pieces += [(f"on line {lineno}:", code) for lineno, code in sorted((on_lines or {}).items())]
    pieces.append(("in the loop:", in_the_loop))
    return "\n".join([sentence, *(f"{where:16} {code}" for where, code in pieces if code)])


SET_UP = "none is needed for the loop, since this is outside it"
REGISTERED_AGAIN = with_code(
    "use the same few buffers in turn",
    "tensor = ring[turn % 2]",
    "ring = [sm.Tensor(shape, dtype, shareable=True) for _ in range(2)]",
)
_INSIDE_THE_BACKEND = "none is known: the backend allocates this for itself"
_UNKNOWN = "none is known, other than to give it less to work on"
_ALLOCATE_ONCE = with_code(
    "allocate it once, and fill it if need be", "array.fill(0)", "array = sm.empty(shape, dtype)"
)
_CONVERT = with_code(
    "cast, scale and transpose in one pass",
    "sm.convert(source, out, scale, bias)",
    "out = sm.empty(source.shape, dtype)",
)
_IN_THE_TARGET = with_code(
    "produce the values in the target itself, with out= or dst=, as here", "np.add(a, b, out=target)"
)

ALLOCATION = r"\b(empty|zeros|ones|full)(_like)?\("
_CAST = r"astype|\.(float|half|to|type)\(|contiguous|/=?\s*255|\b(mean|std)\b(?!\()"
_DUPLICATE = r"\.(copy|clone)\(\)"
# Steps that only a frame goes through, and those that are a frame's only if its pixels pass through them.
_OF_A_FRAME = (
    r"cv2\.resize|copyMakeBorder|blobFromImage|to_ndarray|COLOR_(BGRA?|RGBA?|YUV|GRAY)2(RGB|BGR)(?!A)"
    r"|(transpose|permute)\(\(?(2, 0, 1|0, 3, 1, 2)"
)
_OF_ANY_ARRAY = rf"{_CAST}|{_DUPLICATE}|{ALLOCATION}|\b(pad|stack)\(|\]\s*=[^=]"
_SWAP = r"BGR2RGB\b|RGB2BGR\b|swapRB=True|(\.\.\.|:, ?:), ?::-1\]|1\)+\[::-1\]"
NEARBY_LINES = 20
_MODULES = {"np": "numpy", "numpy": "numpy", "torch": "torch", "cv2": "cv2"}
_UFUNCS = {ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide", ast.MatMult: "matmul"}


def statement_of(source: str) -> ast.stmt | None:
    """Return the statement on a line, or None if that is only a part of one."""
    try:
        (statement,) = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError):
        return None
    return statement


# ---- Frames ----


def _names(source: str) -> tuple[set[str], list[str]]:
    """Return the variables that a line writes or writes into, and from left to right those that it reads."""
    statement = statement_of(source)
    nodes = list(ast.walk(statement)) if statement else []
    stored = (node.value if isinstance(node, ast.Subscript) else node for node in nodes if _is_stored(node))
    read = sorted((node.col_offset, node.id) for node in nodes if isinstance(node, ast.Name) and not _is_stored(node))
    return {node.id for node in stored if isinstance(node, ast.Name)}, [name for _, name in read]


def _is_stored(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def _are_steps_of_one_frame(sources: dict[Line, str], one: Line, other: Line) -> bool:
    if one[0] != other[0] or abs(one[1] - other[1]) > NEARBY_LINES:
        return False
    (written, _), (_, read) = (_names(sources[line]) for line in sorted((one, other)))
    return not written.isdisjoint(read)


def _frame_variable(sources: list[str]) -> str:
    """Return the first variable that these lines take from elsewhere, and not for a size."""
    made = {*_MODULES, "self"}
    for source in sources:
        written, read = _names(source)
        taken = [name for name in read if name not in made and not re.search(rf"\b{name}(\(|.*\]\s*=)", source)]
        if taken and not re.search(ALLOCATION, source) and "self." not in source:
            return taken[0]
        made |= written
    return "frame"


def _convert_frame(sources: list[str], linenos: list[int]) -> str:
    """Return the one call that does what these lines do."""
    text, name = "\n".join(sources), _frame_variable(sources)
    if "to_ndarray" in text:
        frame = f"sm.Frame.from_av({name})"
    elif stored := re.search(r"COLOR_(?:YUV2\w+_(NV12|NV21|I420|YUYV|UYVY)|(BGRA|RGBA|GRAY)2)", text):
        frame = f'sm.Frame({name}, "{(stored[1] or stored[2]).lower()}")'
    else:
        frame = f'sm.Frame({name}, "{"bgr" if re.search(_SWAP, text) else "rgb"}")'
    options = []
    if re.search(r"\bstd\b(?!\()", text):
        options.append(
            "scale=1 / (255 * std), bias=-mean / std" if "255" in text else "scale=1 / std, bias=-mean / std"
        )
    elif re.search(r"/=?\s*255", text):
        options.append("scale=1 / 255")
    if re.search(r"copyMakeBorder|\b(pad|full|zeros)\(", text):
        options.append(f'fit="letterbox", fill={114 if "114" in text else 0}')
    if re.search(r'(YUV|BGRA)2BGR|"bgr24"', text) and not re.search(_SWAP, text):
        options.append('order="bgr"')
    *others, last = map(str, linenos)
    lines = f"lines {', '.join(others)} and {last}" if others else "this line"
    call = f"sm.convert_frame({', '.join([frame, 'pixels', *options])})"
    return with_code(
        f"if it is for the graph, do the work of {lines} in one pass", call, "pixels = sm.empty(spec.shape, spec.dtype)"
    )


def for_frames(sources: dict[Line, str], source_of: Callable[[str, int], str]) -> dict[Line, str]:
    """Return a fix for each of these lines that prepares a frame. The lines that prepare the same one share it."""
    steps = [line for line, source in sources.items() if re.search(f"{_OF_A_FRAME}|{_OF_ANY_ARRAY}", source)]
    fixes: dict[Line, str] = {}
    for first in steps:
        if first not in fixes and re.search(_OF_A_FRAME, sources[first]):
            chain = [first]
            for step in chain:
                chain += [line for line in steps if line not in chain and _are_steps_of_one_frame(sources, step, line)]
            linenos = sorted(lineno for _, lineno in chain)
            # A line in between that only takes a view costs nothing, but may swap the channels.
            between = {lineno: source_of(first[0], lineno).strip() for lineno in range(linenos[0], linenos[-1] + 1)}
            texts = {lineno: text for lineno, text in between.items() if lineno in linenos or re.search(_SWAP, text)}
            fixes |= dict.fromkeys(chain, _convert_frame(list(texts.values()), list(texts)))
    return fixes


# ---- Writing into an array that exists ----


def _output_parameter(call: ast.Call, library: str) -> str:
    """Return the keyword by which this function takes an array for its result, or "" if it has none."""
    owner, _, name = ast.unparse(call.func).rpartition(".")
    if name in ("read", "retrieve") and not call.args:
        return "image"
    home = (
        sys.modules.get(_MODULES[owner]) if owner in _MODULES else np.ndarray if owner and library == "numpy" else None
    )
    function: Any = getattr(home, name, None)
    if function is None:
        return ""
    manual = (function.__doc__ or "")[:400]
    if owner == "cv2":
        # As in "Canny(image, threshold1, threshold2[, edges[, apertureSize]]) -> edges".
        optional = re.match(r"[^\[\n]*(.*) -> (\w+)\n", manual)
        return optional[2] if optional and optional[2] in re.findall(r"\w+", optional[1]) else ""
    try:
        return "out" if "out=None" in manual or "out" in inspect.signature(function).parameters else ""
    except (ValueError, TypeError):
        return ""


def written_into(value: ast.expr, target: str, library: str) -> str:
    """Return a call that leaves this value in the target, or "" if its last operation cannot."""
    if isinstance(value, ast.BinOp) and type(value.op) in _UFUNCS and library in ("numpy", "torch"):
        function = f"{'np' if library == 'numpy' else 'torch'}.{_UFUNCS[type(value.op)]}"
        return f"{function}({ast.unparse(value.left)}, {ast.unparse(value.right)}, out={target})"
    if not isinstance(value, ast.Call) or not (keyword := _output_parameter(value, library)):
        return ""
    if any(given.arg == keyword for given in value.keywords):
        return ""
    added = ast.keyword(keyword, ast.Name(target))
    return ast.unparse(ast.Call(value.func, value.args, [*value.keywords, added]))


def _reusing(statement: ast.stmt | None, library: str, lineno: int) -> str:
    """Return the fix that gives each call the last one's result to fill, or "". Given None, the first makes its own."""
    if not isinstance(statement, ast.Assign | ast.Return) or statement.value is None:
        return ""
    target = statement.targets[0] if isinstance(statement, ast.Assign) else None
    if isinstance(target, ast.Subscript) and library != "opencv" and _is_a_view(target):
        call = written_into(statement.value, ast.unparse(target), library)
        return call and with_code("produce the values in the target itself", call)
    # Unlike a variable, a dict can be filled from inside a function.
    if not (call := written_into(statement.value, f"kept.get({lineno})", library)):
        return ""
    kept = f"kept[{lineno}]"
    # A capture returns a flag and then the frame.
    if re.search(r"\.(read|retrieve)\(image=", call):
        kept = f"_, {kept}"
    line = (
        f"{ast.unparse(target).strip('()')} = {kept} = {call}" if target else f"result = {kept} = {call}; return result"
    )
    return with_code(
        "if its shape stays the same, and the last result is no longer needed, reuse that", line, "kept = {}"
    )


def _is_a_view(target: ast.Subscript) -> bool:
    """Return whether it is surely no list's item or dict's, and no selection by an array, which would be a copy."""
    indices = target.slice.elts if isinstance(target.slice, ast.Tuple) else [target.slice]
    spans = [isinstance(index, ast.Slice) or ast.unparse(index) == "..." for index in indices]
    return any(spans) and all(
        is_span or isinstance(index, ast.Constant) for is_span, index in zip(spans, indices, strict=True)
    )


def for_temporary(library: str, source: str, lineno: int, graph_reads_ordinary: bool) -> str:
    statement = statement_of(source)
    if library == "opencv" and (decoding := re.search(r"\b(imread|imdecode)\(", source)):
        halved = f"image = cv2.{decoding[1]}(source, cv2.IMREAD_REDUCED_COLOR_2)"
        return _UNKNOWN if "REDUCED" in source else with_code("if half the size will do, decode only that", halved)
    if re.search(ALLOCATION, source):
        return _ALLOCATE_ONCE
    if statement and re.search(_DUPLICATE, source):
        return with_code(
            "if nothing writes to either meanwhile, use it as it is", re.sub(_DUPLICATE, "", ast.unparse(statement))
        )
    if library != "opencv" and re.search(_CAST, source):
        return _CONVERT
    if fix := _reusing(statement, library, lineno):
        return fix
    if library == "opencv" or not graph_reads_ordinary or not isinstance(statement, ast.Assign | ast.Expr | ast.Return):
        return _UNKNOWN
    shared = f"with sm.{library}_allocator(): {ast.unparse(statement)}"
    return with_code("none removes this array, but if the graph reads it, have it made in shared memory", shared)


def for_assignment(library: str, source: str, lineno: int) -> str:
    statement = statement_of(source)
    is_into_array = (
        isinstance(statement, ast.Assign)
        and isinstance(target := statement.targets[0], ast.Subscript)
        and _is_a_view(target)
    )
    return (is_into_array and _reusing(statement, library, lineno)) or _IN_THE_TARGET


def for_native(library: str, source: str) -> str:
    if library == "backend":
        return _INSIDE_THE_BACKEND
    if ".tobytes()" in source and (statement := statement_of(source)):
        return with_code("pass a view in place of bytes", ast.unparse(statement).replace(".tobytes()", ".data"))
    return _UNKNOWN
