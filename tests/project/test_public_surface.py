"""What users see of both packages: docstrings, signatures, source, returned types and the version."""

import dataclasses
import functools
import inspect
import pickle
import re
import sys
import typing

import pytest

import qnn_exec as qe
import sharedmem as sm
from sharedmem import runtime

PACKAGES = (sm, qe)
EXPORTED = {f"{package.__name__}.{name}": getattr(package, name) for package in PACKAGES for name in package.__all__}
CLASSES = {name: value for name, value in EXPORTED.items() if inspect.isclass(value)}


def is_ours(value):
    return str(getattr(value, "__module__", "")).partition(".")[0] in ("sharedmem", "qnn_exec")


def fields_of(kind):
    names = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else ()
    return [name for name in names or getattr(kind, "_fields", ()) if not name.startswith("_")]


def members_of(kind):
    """Its public methods and properties, also those that it inherits from a class of ours."""
    found = {name: value for base in reversed(kind.__mro__) if is_ours(base) for name, value in vars(base).items()}
    for name, value in found.items():
        is_slot = inspect.ismemberdescriptor(value)
        if not name.startswith("_") and name not in fields_of(kind) and hasattr(value, "__get__") and not is_slot:
            yield name, getattr(value, "__func__", value)


PUBLIC = EXPORTED | {f"{owner}.{name}": value for owner, kind in CLASSES.items() for name, value in members_of(kind)}


def function_of(value):
    """The Python function whose signature help() shows, if there is one."""
    if inspect.isclass(value):
        return next(filter(inspect.isfunction, (value.__new__, value.__init__)), None)
    if isinstance(value, property | functools.cached_property):
        value = value.fget if isinstance(value, property) else value.func
    return inspect.unwrap(value) if inspect.isfunction(value) else None


def names_in(annotation, namespace):
    """Each class in an annotation. In a quoted one, also each name that a reader could not look up."""
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        for name in re.findall(r"(?<![\w.'\"])[A-Za-z_]\w*(?![\w.])", annotation):
            value = namespace.get(name, getattr(sys.modules["builtins"], name, name))
            is_type = inspect.isclass(value) or getattr(typing, name, None) is value or name == "NDArray"
            if is_type or not any(name in package.__all__ for package in PACKAGES):
                yield value if is_type else name
    elif isinstance(annotation, list):
        yield from (name for each in annotation for name in names_in(each, namespace))
    elif typing.get_origin(annotation) is not typing.Literal:
        yield from names_in(list(typing.get_args(annotation)), namespace)
        if inspect.isclass(kind := typing.get_origin(annotation) or annotation):
            yield kind


def private_types_in(value):
    if (function := function_of(value)) is None:
        return []
    found = names_in(list(function.__annotations__.values()), function.__globals__)
    return [kind for kind in found if isinstance(kind, str) or (is_ours(kind) and kind not in CLASSES.values())]


def lacks_docstring(value):
    text = (value.__doc__ or "").strip()
    # Dataclasses and named tuples make one up from their signature.
    return not text or text.startswith(f"{getattr(value, '__name__', '')}(")


def undocumented_fields(kind):
    documented = re.findall(r"^ +(\w+): \S", (inspect.getdoc(kind) or "").partition("Attributes:")[2], re.MULTILINE)
    return [name for name in fields_of(kind) if name not in documented]


def lacks_source(kind):
    try:
        return f"class {kind.__name__}" not in inspect.getsource(kind)
    except OSError:
        return True


def describes_a_missing_argument(value):
    section = re.search(r"^Args:\n((?: .*\n?)*)", inspect.getdoc(value) or "", re.MULTILINE)
    described = re.findall(r"^ {4}\**(\w+):", section[1], re.MULTILINE) if section else []
    parameters = inspect.signature(value).parameters if described else {}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return not takes_any and set(described) - set(parameters)


RULES = {
    "docstring": (PUBLIC, lacks_docstring),
    "fields": (CLASSES, undocumented_fields),
    "arguments": (PUBLIC, describes_a_missing_argument),
    "public types": (PUBLIC, private_types_in),
    "source": (CLASSES, lacks_source),
}


@pytest.mark.parametrize("rule", RULES)
def test_everything_public_meets_the_rule(rule):
    subjects, find_fault = RULES[rule]
    faults = {name: fault for name, value in subjects.items() if (fault := find_fault(value))}
    assert faults == {}


def test_the_rules_catch_planted_faults():
    @dataclasses.dataclass
    class Planted:
        field: int

    def returns_a_private_type() -> list[runtime.Lease]: ...
    def takes_an_unknown_name(argument: "Hidden | None"): ...  # noqa: F821
    def renamed(new):
        """Do nothing.

        Args:
            old: Gone.
        """

    assert lacks_docstring(Planted) and undocumented_fields(Planted) == ["field"]
    assert private_types_in(returns_a_private_type) == [runtime.Lease]
    assert private_types_in(takes_an_unknown_name) == ["Hidden"]
    assert describes_a_missing_argument(renamed) and lacks_source(type("Made", (), {}))


def test_the_runtimes_interface_is_documented():
    assert [name for name in runtime.__all__ if lacks_docstring(getattr(runtime, name))] == []


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_classes_are_shown_and_pickled_under_their_packages_name(protocol):
    for name, kind in CLASSES.items():
        stored = pickle.dumps(kind, protocol)
        assert repr(kind) == f"<class '{name}'>" and b"._" not in stored and pickle.loads(stored) is kind


def test_a_temporary_pickled_by_the_second_release_opens():
    stored = b"csharedmem._profiling.recorder\nTemporary\n(Vnumpy\nVa.py\nI1\nI2\nI3\ntR."
    assert pickle.loads(stored) == sm.Temporary("numpy", "a.py", 1, 2, 3)


def test_the_version_has_three_numbers():
    assert re.fullmatch(r"\d+\.\d+\.\d+", sm.__version__)
