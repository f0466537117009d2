"""The iterator, and the state in a checkpoint, against a stand-in for openpi."""

import pytest

import grain_robot as gr
from grain_robot.integrations.openpi import create_data_loader, save_state
from tests.integrations import stand_ins
from tests.loading.test_refreshing import add
from tests.support import rows_config


class Manager:
    """Writes a checkpoint only when it is told to, as Orbax does some time after `save`."""

    def __init__(self, folder):
        self.folder = folder

    def save(self, step, items):
        self.assets, self.items = self.folder / str(step) / "assets", items

    def finish(self):
        self.assets.mkdir(parents=True)
        self.items["assets"](self.assets)


@pytest.fixture
def config(monkeypatch, tmp_path):
    stand_ins.install(monkeypatch)
    config = stand_ins.training_config(lambda sample: {"actions": sample["row"]}, norm_stats={})
    config.checkpoint_dir, config.resume = tmp_path, True
    return config


def loader_of(config, lengths=(100,), **options):
    """Each action is its position in the stream."""
    return create_data_loader(config, data=rows_config(list(lengths)), **options)


def next_row(batches):
    return int(next(batches)[1][0])


def train(config, first, last):
    """openpi's loop, which fetches the next batch before it saves. Returns the first row of each step."""
    loader, manager = loader_of(config), Manager(config.checkpoint_dir)
    batches = iter(loader)
    rows = [next_row(batches) for _ in range(first, last + 2)]
    save_state(manager, "weights", loader, last)
    assert next_row(batches) == rows[-1] + config.batch_size
    manager.finish()
    assert manager.items["params"] == "weights" and (manager.assets / "norm_stats.json").exists()
    return rows[:-1]


def test_a_run_goes_on_after_the_saved_step_with_any_batch_size(config):
    assert train(config, 0, 2) == [0, 4, 8]
    config.batch_size = 8
    assert train(config, 3, 4) == [12, 20]
    assert train(config, 5, 5) == [28]


def test_other_data_is_refused_unless_start_step_is_given(config):
    train(config, 0, 2)
    with pytest.raises(gr.StateError, match=r"2/assets/grain_robot_state.json.*start_step=3.*other anchors"):
        loader_of(config, [90])
    assert next_row(iter(loader_of(config, [90], start_step=3))) == 12


def test_a_damaged_state_is_refused_and_without_one_the_loader_seeks(config):
    train(config, 0, 2)
    file = config.checkpoint_dir / "2/assets/grain_robot_state.json"
    file.write_text("{")
    with pytest.raises(gr.StateError, match="start_step=3"):
        loader_of(config)
    file.unlink()
    assert next_row(iter(loader_of(config))) == 12


def test_a_step_whose_batch_was_not_given_cannot_be_saved(config):
    loader = loader_of(config, start_step=5)
    next(iter(loader))
    for step in (3, 6):
        with pytest.raises(gr.ConfigError, match="only at steps 5 to 6"):
            save_state(Manager(config.checkpoint_dir), None, loader, step)


def test_the_state_follows_a_seek(config):
    loader = loader_of(config)
    batches = iter(loader)
    next(batches)
    loader.iterator.seek(10)
    assert next_row(batches) == 40
    loader.write_state(config.checkpoint_dir / "1", next_step=2)
    assert next_row(iter(loader_of(config))) == 44


def test_the_iterator_is_that_of_the_latest_pass(config):
    loader = loader_of(config, start_step=2, num_batches=2)
    first = loader.iterator
    assert [int(actions[0]) for _, actions in loader] == [8, 12]
    assert loader.iterator is first and first.metrics()["epochs/0"] == 0.16
    assert next_row(iter(loader)) == 8 and loader.iterator.metrics()["epochs/0"] == 0.12


def test_a_loader_of_openpis_own_is_saved_as_before(config):
    manager = Manager(config.checkpoint_dir)
    save_state(manager, None, object(), 3)
    manager.finish()
    assert [file.name for file in manager.assets.iterdir()] == ["norm_stats.json"]


def test_a_refresh_reaches_another_process_and_a_checkpoint(config, tmp_path_factory):
    store = add(tmp_path_factory.mktemp("store"), 4)
    data = gr.configs.chunks(store, {"row": 0})
    leader, follower = (create_data_loader(config, data=data) for _ in range(2))
    loops = [iter(leader), iter(follower)]
    assert list(map(next_row, loops)) == [0, 0]
    add(store, 4)
    follower.apply(leader.refresh())
    assert [[next_row(loop), next_row(loop)] for loop in loops] == [[0, 4], [0, 4]]
    manager = Manager(config.checkpoint_dir)
    save_state(manager, "weights", follower, 1)
    manager.finish()
    add(store, 4)
    resumed = iter(create_data_loader(config, data=data))
    assert [next_row(resumed), next_row(resumed)] == [4, 0]
