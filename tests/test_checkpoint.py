import subprocess
import sys

import grain
import numpy as np
import orbax.checkpoint as ocp
import pytest

import grain_robot as gr
from tests.support import assert_same, edit_json, rows_config


def test_the_state_is_saved_and_restored_beside_the_model(tmp_path):
    loader = gr.make_loader(rows_config([99]))
    it = iter(loader)
    _, fetched = next(it), next(it)
    with ocp.CheckpointManager(tmp_path) as manager:
        model = ocp.args.StandardSave({"w": np.ones(2)})
        items = ocp.args.Composite(model=model, data=gr.checkpoint.save_args(it, before=fetched))
        next(it)  # The state was taken when save_args was called.
        manager.save(1, args=items)
    resumed = iter(loader)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.restore(1, args=ocp.args.Composite(data=gr.checkpoint.restore_args(resumed)))
        assert_same(next(resumed), fetched)
        with pytest.raises(gr.StateError, match="seed"):
            other = iter(gr.make_loader(rows_config([99], seed=1)))
            manager.restore(1, args=ocp.args.Composite(data=gr.checkpoint.restore_args(other)))
    with ocp.CheckpointManager(tmp_path) as manager:
        assert manager.restore(1, args=ocp.args.Composite(data=ocp.args.JsonRestore())).data["position"] == 32


def test_a_loader_in_place_of_its_iterator_is_refused():
    with pytest.raises(gr.ConfigError, match="iter"):
        gr.checkpoint.save_args(gr.make_loader(rows_config([9])))


def test_orbaxs_v1_interface(tmp_path):
    v1 = pytest.importorskip("orbax.checkpoint.experimental.v1", reason="this Orbax has no v1 interface")
    if not hasattr(v1.handlers if hasattr(v1, "handlers") else None, "StatefulCheckpointable"):
        pytest.skip("this Orbax cannot save stateful objects")
    loader = gr.make_loader(rows_config([99]))
    it, resumed = iter(loader), iter(loader)
    next(it)
    v1.save_checkpointables(tmp_path / "1", {"data": it})
    v1.load_checkpointables(tmp_path / "1", {"data": resumed})
    assert_same(next(resumed), next(it))


def doubled(batch):
    return batch | {"row": 2 * batch["row"]}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda loader: loader.map(doubled),
        lambda loader: loader.random_map(lambda batch, rng: batch | {"draw": rng.random()}, seed=0),
        lambda loader: grain.experimental.ThreadPrefetchIterDataset(loader.map(doubled), prefetch_buffer_size=2),
        lambda loader: loader.stack(2),
    ],
    ids=["map", "random_map", "prefetch", "stack"],
)
def test_grain_operations_on_a_loader_are_saved_too(tmp_path, wrap):
    it, resumed = (iter(wrap(gr.make_loader(rows_config([99], num_epochs=3)))) for _ in range(2))
    next(it)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.Composite(data=gr.checkpoint.save_args(it)))
        manager.wait_until_finished()
        manager.restore(1, args=ocp.args.Composite(data=gr.checkpoint.restore_args(resumed)))
    assert_same(dict(enumerate(resumed)), dict(enumerate(it)))


def test_a_mapped_batch_can_be_named_and_an_iterator_of_something_else_is_refused():
    loader = gr.make_loader(rows_config([99]))
    it = iter(loader.map(doubled))
    trained, _ = next(it), next(it)
    assert gr.checkpoint.save_args(it, after=trained).item["position"] == 32
    with pytest.raises(gr.ConfigError, match="after= and before="):
        gr.checkpoint.save_args(iter(loader.random_map(lambda batch, rng: batch, seed=0)), after=trained)
    with pytest.raises(gr.ConfigError, match="from_dataset"):
        gr.checkpoint.save_args(iter(gr.make_dataset(rows_config([9]))))


_PLAIN_RESTORE = """
import sys, orbax.checkpoint as ocp
restored = ocp.CheckpointManager(sys.argv[1]).restore(2)
print(restored.data["position"], restored.model["w"], "grain_robot" in sys.modules)
"""


def test_a_plain_restore_gives_the_whole_checkpoint_even_without_us(tmp_path):
    it = iter(gr.make_loader(rows_config([99])))
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (1, 2):
            next(it)
            model = ocp.args.StandardSave({"w": np.ones(2)})
            manager.save(step, args=ocp.args.Composite(model=model, data=gr.checkpoint.save_args(it)))
            manager.wait_until_finished()
            manager.restore(step, args=ocp.args.Composite(data=gr.checkpoint.restore_args(it)))
        assert manager.restore(1).data["position"] == 32
    output = subprocess.check_output([sys.executable, "-c", _PLAIN_RESTORE, tmp_path], text=True)
    assert output.splitlines()[-1] == "64 [1. 1.] False"


def test_a_checkpoint_that_names_our_handler_as_the_first_release_did_restores(tmp_path):
    it = iter(gr.make_loader(rows_config([99])))
    next(it)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.Composite(data=gr.checkpoint.save_args(it)))
    named = {"data": "grain_robot.checkpoint._StateHandler"}
    edit_json(tmp_path / "1/_CHECKPOINT_METADATA", lambda content: content.update(item_handlers=named))
    with ocp.CheckpointManager(tmp_path) as manager:
        assert manager.restore(1).data == it.get_state()
