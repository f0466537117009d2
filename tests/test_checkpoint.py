import numpy as np
import orbax.checkpoint as ocp
import pytest

import grain_robot as gr
from tests.support import assert_same, rows_config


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
