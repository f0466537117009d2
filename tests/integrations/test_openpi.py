"""Runs where openpi is installed. What needs no openpi is in the other files of this folder."""

import dataclasses
import itertools
import threading

import h5py
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import grain_robot as gr
from grain_robot.core.tree import flatten, sample_at
from grain_robot.integrations.openpi import compute_norm_stats, create_data_loader, save_state
from tests.support import assert_same, having
from tests.writers.lerobot import STILL, VIDEO

training = pytest.importorskip("openpi.training.config", reason="openpi is not installed")
import optax  # noqa: E402
from flax import nnx  # noqa: E402
from openpi import transforms  # noqa: E402
from openpi.models import model, pi0_config  # noqa: E402
from openpi.shared import array_typing, normalize  # noqa: E402
from openpi.training import checkpoints, droid_rlds_dataset, utils  # noqa: E402


class Bytes:
    """Takes the place of PaliGemma's tokeniser, which would be downloaded."""

    def __init__(self, length):
        self.length = length

    def tokenize(self, prompt, state=None):
        tokens = np.array(list(prompt.encode().ljust(self.length, b"\0")[: self.length]))
        return tokens, tokens > 0


@dataclasses.dataclass(frozen=True)
class Recordings(training.LeRobotLiberoDataConfig):
    def create(self, *args):
        names = {"observation/image": VIDEO, "observation/wrist_image": STILL, "observation/state": "observation.state"}
        repack = transforms.Group([transforms.RepackTransform(names | {"actions": "action", "prompt": "prompt"})])
        return dataclasses.replace(super().create(*args), repack_transforms=repack, action_sequence_keys=("action",))


@pytest.fixture(params=["rlds", "lerobot"])
def case(request, data, tmp_path, monkeypatch):
    monkeypatch.setattr(training._tokenizer, "PaligemmaTokenizer", Bytes)
    monkeypatch.setenv("HF_LEROBOT_HOME", str(data.root))
    if request.param == "rlds":
        datasets = [droid_rlds_dataset.RLDSDataset(data.root.name, "droid", 1.0)]
        space = droid_rlds_dataset.DroidActionSpace.JOINT_POSITION
        factory = training.RLDSDroidDataConfig(
            "droid", rlds_data_dir=str(data.root.parent), action_space=space, datasets=datasets
        )
        raw = gr.configs.droid(data.droid, action_horizon=5, corrected=False)
    else:
        factory = Recordings("lerobot", base_config=training.DataConfig(prompt_from_task=True))
        raw = gr.configs.lerobot(data.lerobot, {"action": np.arange(5) / 10})
    folders = {"assets_base_dir": str(tmp_path / "assets"), "checkpoint_base_dir": str(tmp_path / "checkpoints")}
    config = training.TrainConfig(
        "test", exp_name="run", model=pi0_config.Pi0Config(action_horizon=5), data=factory, batch_size=4, **folders
    )
    return config, having(raw, batch_size=4, seed=config.seed)


def with_stats(config):
    gr.save_stats(compute_norm_stats(config), config.assets_dirs / config.data.repo_id)
    return config


def test_batches_equal_its_own_transforms_on_the_same_rows(case):
    config, raw = case
    with pytest.raises(ValueError, match="stats not found"):
        create_data_loader(config)
    loader = create_data_loader(with_stats(config), shuffle=True, num_batches=2)
    own = loader.data_config()
    assert (
        normalize.load(config.assets_dirs / config.data.repo_id).keys() == own.norm_stats.keys() == {"state", "actions"}
    )
    groups = (
        own.repack_transforms.inputs,
        own.data_transforms.inputs,
        [transforms.Normalize(own.norm_stats)],
        own.model_transforms.inputs,
    )
    transform, batches = transforms.compose([each for group in groups for each in group]), list(loader)
    assert len(batches) == 2
    samples = [sample_at(flatten(gr.make_loader(raw).batch(1)), row) for row in range(4)]
    if raw.preset == "lerobot":
        as_lerobot = lambda image: image.transpose(2, 0, 1).astype("f4") / 255  # noqa: E731
        samples = [
            each | {"prompt": each["task"], VIDEO: as_lerobot(each[VIDEO]), STILL: as_lerobot(each[STILL])}
            for each in samples
        ]
    expected = jax.tree.map(lambda *rows: jax.numpy.asarray(np.stack(rows)), *map(transform, samples))
    expected = model.Observation.from_dict(expected), expected["actions"]
    assert_same(*(dict(enumerate(jax.tree.leaves(each))) for each in (batches[1], expected)))
    fast, _ = list(create_data_loader(config, shuffle=True, num_batches=2, fast_resize=True))[1]
    assert np.abs(fast.images["base_0_rgb"] - expected[0].images["base_0_rgb"]).mean() < 0.01


@pytest.mark.parametrize(("framework", "first"), [("jax", 3), ("pytorch", 2)])
def test_it_resumes_after_the_latest_checkpoint(case, framework, first):
    config = with_stats(case[0])
    expected = [actions for _, actions in itertools.islice(create_data_loader(config, shuffle=True), 4)]
    with ocp.CheckpointManager(config.checkpoint_dir) as manager:
        manager.save(2, args=ocp.args.JsonSave({}))
    resumed = create_data_loader(dataclasses.replace(config, resume=True), shuffle=True, framework=framework)
    np.testing.assert_allclose(next(iter(resumed))[1], expected[first], rtol=1e-6)


def leaves(batch):
    return dict(enumerate(jax.tree.leaves(batch)))


def batches_of(config, count, **options):
    return list(create_data_loader(config, shuffle=True, num_batches=count, **options))


def test_the_frame_cache_and_workers_change_no_batch(case, tmp_path):
    config = with_stats(case[0])
    expected = leaves(batches_of(config, 2))
    assert_same(leaves(batches_of(config, 2, frame_cache=tmp_path / "frames", num_workers=1)), expected)
    loader = create_data_loader(config, shuffle=True, num_batches=2, frame_cache=tmp_path / "frames")
    assert_same(leaves(list(loader)), expected)
    assert loader.iterator.metrics()["frame_cache_hit_rate"] == 1


def test_data_gives_the_batches_of_the_dataset_that_it_stands_for(case):
    config, raw = with_stats(case[0]), case[1]
    assert_same(leaves(batches_of(config, 2, data=raw)), leaves(batches_of(config, 2)))
    assert raw.transforms == ()


@pytest.mark.parametrize("case", ["lerobot"], indirect=True)
def test_an_edit_mixes_in_a_dataset_of_another_format(case, data):
    names = {"observation/wrist_image_left": STILL, "observation/exterior_image_1_left": VIDEO}
    readers = [gr.recipes.Chunk(key, field) for field, key in names.items()]
    readers += [
        gr.recipes.Chunk("observation.state", "pair"),
        gr.recipes.Chunk("action", "pair", window=range(5)),
        gr.recipes.Chunk("task", "language_instruction"),
    ]
    pair = gr.transforms.Derive("pair", ["observation/joint_position"], lambda joints: joints[:, :2] * 0 - 1)
    other = gr.configs.custom(data.droid, gr.recipes.Recipe(derived=[pair], readers=readers))

    def edit(ours):
        ours.filters = [gr.transforms.Trim(start=2)]
        return gr.experimental.pooled(gr.configs.mix([ours, other], [1, 1]), run=2, lanes=4)

    batches = batches_of(case[0], 4, edit=edit, skip_norm_stats=True, fast_resize=True)
    steps = np.concatenate([observation.state[:, 1] for observation, _ in batches])
    assert len(steps) == 16 and (steps == -1).any() and steps[steps != -1].min() >= 2
    assert batches[0][0].images["base_0_rgb"].shape == (4, 224, 224, 3)
    assert compute_norm_stats(case[0], edit=edit)["state"].min.tolist() == [-1, -1]


def test_it_decodes_in_full_unless_it_is_told_otherwise(case):
    def edit(ours):
        return gr.configs.mix([ours], [1])

    for given, expected in (({}, True), ({"decode_in_full": False}, False)):
        loader = create_data_loader(case[0], skip_norm_stats=True, edit=edit, **given)
        next(iter(loader))
        assert loader.iterator._pipeline.decode.in_full == (expected,)


def train_state(step):
    graph, params = nnx.split(nnx.Linear(2, 2, rngs=nnx.Rngs(step)))
    optimizer = optax.sgd(0.1)
    with array_typing.disable_typechecking():
        return utils.TrainState(jax.numpy.asarray(step), params, graph, optimizer.init(params), optimizer, None)


def manager_of(config):
    return checkpoints.initialize_checkpoint_dir(config.checkpoint_dir, keep_period=None, overwrite=False, resume=True)


def test_the_state_is_saved_in_its_checkpoint_and_checked_on_resume(case, monkeypatch):
    config = with_stats(case[0])
    expected = np.concatenate([actions for _, actions in batches_of(config, 5)])
    may_write, save_stats = threading.Event(), normalize.save
    monkeypatch.setattr(normalize, "save", lambda *args: may_write.wait(60) and save_stats(*args))

    (manager, _), loader = manager_of(config), create_data_loader(config, shuffle=True)
    batches = iter(loader)
    list(itertools.islice(batches, 4))  # Those of steps 0 to 2, and one ahead.
    save_state(manager, train_state(3), loader, 2)
    next(batches)  # The loop goes on while the checkpoint is being written.
    assert not (config.checkpoint_dir / "2").exists()
    may_write.set()
    manager.close()

    config = dataclasses.replace(config, resume=True, batch_size=8)
    (manager, is_resuming), loader = manager_of(config), create_data_loader(config, shuffle=True)
    np.testing.assert_array_equal(next(iter(loader))[1], expected[12:])
    assert is_resuming and checkpoints.restore_state(manager, train_state(0), loader).step == 3
    manager.close()
    # These two are what openpi serves a policy from.
    assert checkpoints.load_norm_stats(config.checkpoint_dir / "2/assets", loader.data_config().asset_id)
    params = model.restore_params(config.checkpoint_dir / "2/params")
    np.testing.assert_array_equal(params["kernel"], train_state(3).params["kernel"].value)
    with pytest.raises(gr.StateError, match="seed was 42 and is 1"):
        create_data_loader(dataclasses.replace(config, seed=1), shuffle=True)


def test_the_pytorch_trainer_resumes_from_a_written_state(case):
    config = with_stats(case[0])
    loader = create_data_loader(config, shuffle=True, framework="pytorch", num_batches=4)
    expected = np.concatenate([actions for _, actions in loader])
    loader.write_state(config.checkpoint_dir / "tmp_3", 3)
    (config.checkpoint_dir / "tmp_3").rename(config.checkpoint_dir / "3")
    config = dataclasses.replace(config, resume=True, batch_size=2)
    np.testing.assert_array_equal(batches_of(config, 1, framework="pytorch")[0][1], expected[12:14])


def test_alohas_own_transforms_take_hdf5_data(tmp_path, monkeypatch):
    monkeypatch.setattr(training._tokenizer, "PaligemmaTokenizer", Bytes)
    rows = np.zeros((20, 14), np.float32)
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        file["action"] = file["observations/qpos"] = rows
        file["observations/images/top"] = np.full((20, 24, 32, 3), (255, 0, 0), np.uint8)
    readers = [
        gr.recipes.Chunk("observation.images.top", "observations/images/top"),
        gr.recipes.Chunk("observation.state", "observations/qpos"),
        gr.recipes.Chunk("action", window=range(5)),
    ]
    given = gr.configs.custom(tmp_path / "episode_0.hdf5", gr.recipes.Recipe(readers=readers))
    factory = training.LeRobotAlohaDataConfig("lab/aloha", default_prompt="go")
    config = training.TrainConfig("test", model=pi0_config.Pi0Config(action_horizon=5), data=factory, batch_size=4)
    ((observation, _),) = batches_of(config, 1, data=given, skip_norm_stats=True)
    assert observation.images["base_0_rgb"][0, 112, 112].tolist() == [1, -1, -1]


def test_a_dropped_camera_is_masked_and_a_dropped_state_leaves_the_actions(case):
    config, raw = case
    wrist, state = (
        (STILL, "observation.state")
        if raw.preset == "lerobot"
        else ("observation/wrist_image", "observation/joint_position")
    )
    config = dataclasses.replace(with_stats(config), batch_size=32)
    dropouts = [gr.transforms.Dropout(wrist, 0.5), gr.transforms.Dropout(state, 0.5)]
    ((plain, plain_actions),) = batches_of(config, 1)
    ((seen, actions),) = batches_of(config, 1, edit=lambda ours: having(ours, transforms=dropouts))
    kept = flatten(gr.make_loader(having(raw, transforms=dropouts, batch_size=32)).batch(0))
    assert 5 < kept[f"present/{wrist}"].sum() < 27
    assert (seen.image_masks["left_wrist_0_rgb"] == kept[f"present/{wrist}"]).all()
    assert seen.image_masks["base_0_rgb"].all() and not seen.image_masks["right_wrist_0_rgb"].any()
    assert (actions == plain_actions).all()
    assert (seen.state[:, 0] == np.where(kept[f"present/{state}"], plain.state[:, 0], 0)).all()


def test_statistics_for_each_step_and_dataset_are_those_that_openpi_loads_by_asset_id(case, tmp_path):
    config, raw = case
    data = gr.configs.mix({"all": raw, "again": raw}, [1, 1])
    stats = compute_norm_stats(config, data=data, per_step=True, per_dataset=True)
    loader = create_data_loader(config, data=data, dataset_stats=stats)
    assert np.abs(next(iter(loader))[1]).max() < 20
    loader.write_state(tmp_path, 1)
    loaded = checkpoints.load_norm_stats(tmp_path / "assets", "all")
    assert loaded["actions"].mean.shape[0] == 5 and (loaded["actions"].mean == stats["all"]["actions"].mean).all()
