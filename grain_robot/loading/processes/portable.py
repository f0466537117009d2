"""Pickles for helpers. They hold none of the user's code, which must run in the user's own process."""

import dataclasses
import io
import pickle
import sys
import types
from typing import Any

import cloudpickle
import numpy as np

from grain_robot.loading.processes.tasks import Cameras
from grain_robot.pipeline.dataset import Dataset
from grain_robot.pipeline.pipeline import Pipeline
from grain_robot.pipeline.steps import Call
from grain_robot.sources.base import EpisodeSource
from grain_robot.sources.derived import DerivedSource
from grain_robot.sources.views import SourceView

_ERAS_IN_HELPERS = 2  # The pictures of still earlier ones are decoded in the training process.
_LIBRARIES = {"grain_robot", "cloudpickle", "ml_dtypes", "numpy", "pyarrow", *sys.stdlib_module_names}


def _is_of_a_library(value: Any) -> bool:
    """It looks at the value alone, and not at what that holds."""
    if isinstance(value, np.ufunc):  # Not all of these say where they come from.
        return vars(np).get(value.__name__) is value
    # A cached or compiled function is pickled by its name too, and an object's pickle need not name its class.
    modules = [getattr(value if callable(value) else type(value), "__module__", None) or "builtins"]
    if isinstance(value, types.FunctionType):  # A wrapper may have copied its `__module__` from what it wraps.
        modules.append(value.__globals__.get("__name__", ""))
    return all(str(module).partition(".")[0] in _LIBRARIES for module in modules)


class _LibraryPickler(cloudpickle.Pickler):
    """Refuses any class or function of the user's. It leaves out what served only to build and describe a pipeline."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Call):
            return Call, (value.text,)
        if isinstance(value, Dataset):
            bare = dataclasses.replace(value, applied=(), splits=(), sampler=None, preset_derived=())
            return bare.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if not _is_of_a_library(value):
            raise pickle.PicklingError(f"A {type(value).__name__} is the user's own")
        return super().reducer_override(value)


class _CameraPickler(_LibraryPickler):
    """Also leaves out derived fields, since stored images need none."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, DerivedSource):
            return SourceView, (value._inner,)
        return super().reducer_override(value)


def _pickled(value: Any, pickler: type[_LibraryPickler]) -> bytes | None:
    file = io.BytesIO()
    try:
        pickler(file).dump(value)
    except (TypeError, pickle.PicklingError):
        return None
    return file.getvalue()


def whole_pipeline(pipeline: Pipeline) -> bytes | None:
    """None if any code of the user's has a part in its batches."""
    return _pickled(pipeline, _LibraryPickler)


def cameras(pipeline: Pipeline) -> tuple[bytes, list[EpisodeSource]] | None:
    """The `Cameras` of the sources that store images and are not the user's own, and those sources."""
    sources = []
    for branch in pipeline.branches:
        if not any(key_spec.field.kind == "image" for step in branch.reading for key_spec in step.spec.values()):
            continue
        for era in (*branch.earlier[-_ERAS_IN_HELPERS:], branch):
            if _pickled(era.dataset.source, _CameraPickler) is not None:
                sources.append(era.dataset.source)
    pickled = _pickled(Cameras(sources, pipeline.decode), _CameraPickler) if sources else None
    return None if pickled is None else (pickled, sources)
