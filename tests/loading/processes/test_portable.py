import functools
import subprocess
import sys

import numpy as np
import pytest

import grain_robot as gr
from grain_robot import recipes as R
from grain_robot import transforms as T
from grain_robot.loading.build import checked_pipeline
from grain_robot.loading.processes import portable
from tests.support import PRESETS, Numbers, having

_MAKES_A_BATCH_OF_EACH = """
import pathlib, pickle, sys
import numpy as np

sys.modules.update(jax=None, orbax=None)
for file in pathlib.Path(sys.argv[1]).iterdir():
    pipeline = pickle.loads(file.read_bytes())
    pipeline.batch(pipeline.pick(np.arange(4)))
"""


def test_every_preset_runs_whole_in_a_process_without_jax(data, tmp_path):
    configs = {name: make(data) for name, make in PRESETS.items()}
    configs["open_x"] = gr.configs.open_x(data.open_x, "bridge_dataset")
    configs["hdf5"] = gr.configs.chunks(data.aloha, {"action": range(3)})
    configs["chain"] = gr.configs.from_dataset(R.anchors(data.bridge).shuffle(0).map(R.Chunk("action")).batch(4))
    for name, config in configs.items():
        pickled = portable.whole_pipeline(checked_pipeline(config))
        assert pickled is not None, name
        (tmp_path / name).write_bytes(pickled)
    subprocess.run([sys.executable, "-c", _MAKES_A_BATCH_OF_EACH, tmp_path], check=True)


@functools.wraps(np.negative)
def passing_for_numpy(values):
    return -values


@functools.cache
def tokens_of(text):
    return [len(text)]


TOKENIZE = T.Tokenize(tokens_of, length=1)


class Unpicklable:
    def __call__(self, batch):
        return batch

    def __getstate__(self):
        raise RuntimeError("As a lock of multiprocessing does.")


class Disguised(functools.partial):
    """Its pickle says nothing of its own class."""

    def __reduce__(self):
        return functools.partial, (np.negative,)


class OwnView(gr.sources.SourceView):
    pass


@pytest.mark.parametrize(
    ("settings", "is_whole"),
    [
        ({"filters": (T.Where(lambda metadata: True),)}, True),
        ({"derived": (T.Derive("action", "action", np.negative),)}, True),
        ({"derived": (T.Derive("action", "action", passing_for_numpy),)}, False),
        ({"derived": (T.Derive("action", "action", Disguised(np.abs)),)}, False),
        ({"derived": (T.Derive("action", "action", eval("lambda values: values", {})),)}, False),
        ({"recipe": R.Recipe(readers=[R.Chunk("prompt", "language_instruction")], transforms=[TOKENIZE])}, False),
        ({"transforms": (Unpicklable(),)}, False),
        ({"transforms": (T.PerSample(lambda sample: sample),)}, False),
        ({"recipe": R.Recipe(readers=[R.Chunk("goal", "action", at=lambda plan: plan.steps)])}, False),
    ],
)
def test_only_code_that_has_a_part_in_batches_keeps_them_here(data, settings, is_whole):
    config = gr.configs.chunks(data.bridge, {"observation/image_0": 0, "action": 0})
    pipeline = checked_pipeline(having(config, **settings))
    assert (portable.whole_pipeline(pipeline) is not None) == is_whole
    assert portable.cameras(pipeline) is not None


def test_the_libraries_own_compiled_functions_may_go_to_a_helper():
    assert portable._pickled([np.random.default_rng(0), np.mean, len], portable._LibraryPickler) is not None


def test_nothing_of_the_users_own_source_or_view_goes_to_a_helper(data):
    for source, camera in [(Numbers([5]), "image"), (OwnView(gr.open_source(data.pusht)), "img")]:
        pipeline = checked_pipeline(gr.configs.chunks(source, {camera: 0}))
        assert portable.whole_pipeline(pipeline) is None
        assert portable.cameras(pipeline) is None
