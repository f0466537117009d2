"""Runs where openpi is installed. What needs no openpi is in the other files of this folder."""

import dataclasses
import itertools

import numpy as np
import orbax.checkpoint as ocp
import pytest

import grain_robot as gr
from grain_robot.core.tree import flatten, sample_at
from grain_robot.integrations.openpi import compute_norm_stats, create_data_loader
from tests.support import assert_same, having
from tests.writers.lerobot import STILL, VIDEO

training = pytest.importorskip("openpi.training.config", reason="openpi is not installed")
from openpi import transforms  # noqa: E402
from openpi.models import model, pi0_config  # noqa: E402
from openpi.shared import normalize  # noqa: E402
from openpi.training import droid_rlds_dataset  # noqa: E402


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
        raw = gr.configs.droid(data.droid, action_horizon=5)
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
    import jax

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
