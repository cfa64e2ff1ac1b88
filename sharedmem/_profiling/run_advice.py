"""Code that removes a run's own copies. Where the call can be read, it is the user's own line, rewritten."""

import ast
import re
import string
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

from . import events
from .advice import NEARBY_LINES, statement_of, with_code, written_into

Row = dict[str, Any]
SourceOf = Callable[[int], str]

_FOR_A_BINDING = "step = graph.bind()", "np.add(a, b, out=step.inputs[name]); step.run()"
_FOR_ANY_ARRAY = "array = sm.empty(shape, dtype)", "np.add(a, b, out=array)"
_NEW_ARRAY = re.compile(r"(?:np|numpy|sm)\.(empty|zeros)(_like)?\(")
_STILL_A_PASS = "sm.convert is still a pass, so let it do your last scaling or cast too"


def for_reason(reason: str, graph: str = "", tensors: Iterable[str] = ()) -> str:
    """Return a reason's fix, with the code that is the same for every line, if it has any."""
    sentence, code = events.FIXES.get(reason, ""), events.CODE.get(reason)
    if not isinstance(code, tuple):
        return sentence
    before, inside = (string.Template(each).substitute(graph=repr(graph), tensors=list(tensors)) for each in code)
    return with_code(sentence, inside, before)


def _statement_at(source_of: SourceOf, lineno: int) -> ast.stmt | None:
    """Return the simple statement that starts on this line, and may go on over the next ones."""
    text = ""
    for following in range(lineno, lineno + NEARBY_LINES):
        text += source_of(following) + "\n"
        if statement := statement_of(textwrap.dedent(text)):
            return None if hasattr(statement, "body") else statement
    return None


def _maker_of(value: ast.expr, source_of: SourceOf, lineno: int) -> tuple[int, ast.expr] | None:
    """Return the line and the expression that a variable was last assigned, if it is near and in the same function."""
    for earlier in range(lineno - 1, max(0, lineno - NEARBY_LINES), -1) if isinstance(value, ast.Name) else ():
        source = source_of(earlier).strip()
        if re.match(rf"(async )?def |for .*\b{ast.unparse(value)}\b.* in ", source):
            break
        if isinstance(statement := statement_of(source), ast.Assign):
            targets = [ast.unparse(target) for target in statement.targets]
            if targets == [ast.unparse(value)]:
                return earlier, statement.value
            if any(ast.unparse(value) in re.split(r"[(), ]+", target) for target in targets):
                break
    return None


def _made_in(value: ast.expr, array: str, is_stored: bool) -> str:
    """Return an expression that makes this value in the array with no pass of its own, or "" if none is known."""
    match value:
        case ast.Call(ast.Attribute(inner, "astype"), [dtype]) if "float" in ast.unparse(dtype):
            return _made_in(inner, array, is_stored) or _converted(inner, array, is_stored)
        case ast.BinOp(source, ast.Mult() | ast.Div() as operator, ast.Constant(factor)) if is_stored:
            return _converted(source, array, True, f"{'1 / ' if isinstance(operator, ast.Div) else ''}{factor!r}")
        case ast.BinOp(left) if not is_stored and not isinstance(left, ast.List):
            return written_into(value, array, "numpy")
        # A method may be torch's, whose out= takes no numpy array.
        case ast.Call(ast.Attribute(ast.Name("np" | "numpy" | "cv2"))) if not is_stored:
            return written_into(value, array, "numpy")
    return ""


def _converted(value: ast.expr, array: str, is_stored: bool, scale: str = "1") -> str:
    steps = f", {scale} / {array}_steps.scale, {array}_steps.zero_point" if is_stored else ""
    return f"sm.convert({ast.unparse(value)}, {array}{steps})"


def _entry(arrays: ast.Dict, name: str) -> int | None:
    keys = [key.value if isinstance(key, ast.Constant) else None for key in arrays.keys]
    return keys.index(name) if name in keys else None


class _Run:
    """A call of a graph's or a session's `run`, and the changes that give it shared arrays."""

    def __init__(self, call: ast.Call, source_of: SourceOf, lineno: int) -> None:
        self._source_of, self._lineno = source_of, lineno
        self._graph = ast.unparse(call.func).rpartition(".")[0]
        # A session takes the names of the outputs first.
        self._is_session = bool(call.args) and isinstance(call.args[0], ast.Constant | ast.List)
        self.set_up: list[str] = []
        self.other_lines: dict[int, str] = {}
        self.notes: list[str] = []
        self._arrays: dict[str, ast.Dict] = {}
        for position, kind in enumerate(("inputs",) if self._is_session else ("inputs", "outputs"), self._is_session):
            if position < len(call.args):
                call.args[position] = self._as_dict(kind, call.args[position])
        for keyword in call.keywords:
            if named := {"inputs": "inputs", "input_feed": "inputs", "out": "outputs"}.get(keyword.arg or ""):
                keyword.value = self._as_dict(named, keyword.value)

    def _as_dict(self, kind: str, given: ast.expr) -> ast.expr:
        if isinstance(given, ast.Constant | ast.Starred):
            return given
        self._arrays[kind] = given if isinstance(given, ast.Dict) else ast.Dict([None], [given])
        return self._arrays[kind]

    def _find(self, name: str) -> tuple[str, int] | None:
        """Return whether it is one of the inputs or outputs, and its place there. An entry is added if need be."""
        for kind, arrays in self._arrays.items():
            if (index := _entry(arrays, name)) is not None:
                return kind, index
        unlisted = [(kind, arrays) for kind, arrays in self._arrays.items() if None in arrays.keys]
        if len(unlisted) != 1 or unlisted[0][1].keys.count(None) != 1:
            return None
        ((kind, arrays),) = unlisted
        arrays.values.append(ast.Subscript(arrays.values[arrays.keys.index(None)], ast.Constant(name)))
        arrays.keys.append(ast.Constant(name))
        return kind, len(arrays.keys) - 1

    def share(self, name: str, is_stored: bool) -> bool:
        """Give this tensor a shared array of its own. Return False if the call does not show where it is passed."""
        if not (found := self._find(name)):
            return False
        kind, index = found
        values, array = self._arrays[kind].values, "shared_" + re.sub(r"\W", "_", name, flags=re.ASCII)
        spec = f"{self._graph}.{kind}[{name!r}]"
        set_up = f"spec = {spec}; {array} = sm.empty(spec.shape, spec.dtype)"
        if self._is_session:
            set_up = f"{array} = sm.empty(shapes[{name!r}], dtypes[{name!r}])"
        elif is_stored:
            set_up += f"; {array}_steps = spec.quantization"
        value, maker = values[index], _maker_of(values[index], self._source_of, self._lineno)
        if kind == "outputs":
            values[index] = ast.Name(array)
            self.notes.append(f"read {name!r} from {array}")
        elif made := _made_in(value, array, is_stored):
            values[index] = ast.Name(made)
        elif maker and not is_stored and (new := _NEW_ARRAY.match(ast.unparse(maker[1]))):
            filling = f"; {array}.fill(0)" if new[1] == "zeros" else ""
            self.other_lines[maker[0]] = f"{ast.unparse(value)} = {array}{filling}"
        elif maker and (made := _made_in(maker[1], array, is_stored)):
            self.other_lines[maker[0]] = f"{ast.unparse(value)} = {made}"
        else:
            values[index] = ast.Name(_converted(value, array, is_stored))
            self.notes.append(_STILL_A_PASS)
        self.set_up.append(set_up)
        return True


def _calls_in(statement: ast.stmt | None) -> list[ast.Call]:
    return [node for node in ast.walk(statement) if isinstance(node, ast.Call)] if statement else []


def _unchanged_code(row: Row, runs: list[ast.Call]) -> str:
    """Return the fix for a tensor whose line cannot be rewritten."""
    if events.CODE.get(row["reason"]) != events.IN_SHARED_ARRAY:
        return for_reason(row["reason"], row["graph"])
    is_binding = bool(runs) and not runs[0].args and not runs[0].keywords
    before, inside = _FOR_A_BINDING if is_binding else _FOR_ANY_ARRAY
    return with_code(f"{events.FIXES[row['reason']]}, as here", inside, before)


def for_tensors(rows: list[Row], source_of: SourceOf, lineno: int) -> list[str]:
    """Return a fix for each tensor that one line did not use in place. Those that change the line share one."""
    statement = _statement_at(source_of, lineno)
    calls = _calls_in(statement)
    runs = [call for call in calls if isinstance(call.func, ast.Attribute) and call.func.attr in ("run", "run_async")]
    run = _Run(runs[0], source_of, lineno) if len(runs) == 1 else None
    asking = [call for call in calls if "copy=True" in map(ast.unparse, call.keywords)]
    mended: dict[tuple[str, str], bool] = {}
    for row in rows:
        name, reason = key = row["tensor"], row["reason"]
        if reason == events.REQUESTED:
            mended[key] = bool(asking)
            for call in asking:
                call.keywords = [keyword for keyword in call.keywords if keyword.arg != "copy"]
        elif run and row["graph"] and (code := events.CODE.get(reason)) in (events.IN_SHARED_ARRAY, events.AS_STORED):
            is_done = any(was for (other, why), was in mended.items() if other == name and why != events.REQUESTED)
            mended[key] = is_done or run.share(name, code == events.AS_STORED)
    sentences = [events.FIXES[reason] for (_, reason), was in mended.items() if was]
    fix = "; ".join(dict.fromkeys(sentences + (run.notes if run else [])))
    if statement and sentences:
        line = re.sub(r"\{\*\*([\w.]+)\}", r"\1", ast.unparse(statement))
        fix = with_code(fix, line, *(run.set_up if run else ()), on_lines=run.other_lines if run else {})
    return [fix if mended.get((row["tensor"], row["reason"])) else _unchanged_code(row, runs) for row in rows]
