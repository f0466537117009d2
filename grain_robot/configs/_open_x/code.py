"""A digest of what some stages compute, which changes when their settings or their functions' code do."""

import argparse
import contextlib
import dataclasses
import functools
import hashlib
import os
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from grain_robot.sources.base import EpisodeSource

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)


def code_digest(value: Any) -> str:
    return hashlib.sha256("\0".join(_parts(value, {})).encode(errors="surrogatepass")).hexdigest()[:16]


def _is_library(value: Any) -> bool:
    """Installed code other than ours counts by its name alone."""
    file = getattr(getattr(value, "__code__", None), "co_filename", "")
    return file.startswith(_LIBRARY_FOLDERS) and not (value.__module__ or "").startswith("grain_robot.")


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[str]:
    """`seen` holds on to each object, so that no other gets its id."""
    if isinstance(value, str | bytes | int | float | complex | slice | range | np.generic | os.PathLike | None):
        yield repr(value)
        return
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
        return
    yield str(getattr(value, "__name__", type(value).__name__))
    if id(value) not in seen:
        seen[id(value)] = value
        for inner in _contents(value):
            yield from _parts(inner, seen)


def _contents(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | np.ndarray):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, Mapping | ConfigDict):
        return list(value.items())
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, types.FunctionType):
        return [] if _is_library(value) else _used_by(value)
    kind = value if isinstance(value, type) else type(value)
    own = [each for each in kind.__mro__ if _is_the_users(each)]
    if not isinstance(value, type | EpisodeSource) and hasattr(value, "__dict__"):
        if own or dataclasses.is_dataclass(value) or callable(value) or isinstance(value, _NAMESPACES):
            methods = [each for one in kind.__mro__ for name, each in vars(one).items() if _computes(name, each)]
            return [vars(value), methods, kind]
    elif isinstance(value, type):
        return [item for each in own for item in vars(each).items() if not item[0].startswith(("__", "_abc"))]
    return []


def _is_the_users(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    if kind.__module__ in sys.builtin_module_names or kind.__module__.startswith("grain_robot."):
        return False
    return not (getattr(module, "__file__", None) or "").startswith(_LIBRARY_FOLDERS)


def _computes(name: str, member: Any) -> bool:
    return isinstance(member, types.FunctionType) and name in ("__call__", "of", "_compute", "_rewrite")


def _used_by(function: types.FunctionType) -> list[Any]:
    """A function's code and defaults, and the values that it names in its closure, its module and other modules."""
    names = sorted(_names_in(function.__code__))
    named = [function.__globals__[name] for name in names if name in function.__globals__]
    closure = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The enclosing function never set this variable.
            closure.append(cell.cell_contents)
    modules, members = [each for each in (*named, *closure) if isinstance(each, types.ModuleType)], []
    for module in modules:  # The list grows by the modules that are reached through others.
        members += [vars(module)[name] for name in names if name in vars(module)]
        modules += [each for each in members if isinstance(each, types.ModuleType) and each not in modules]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, closure, named, members]


def _names_in(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)))
