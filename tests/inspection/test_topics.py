"""What `inspect` and `validate` say of recordings."""

import json
import re
import textwrap

import pytest

import grain_robot as gr
from tests.writers import recordings


@pytest.fixture
def faulty(tmp_path):
    """The second has a gap in its camera, commands that begin late, and joints that are stamped by another clock."""
    recordings.write_mcap(tmp_path / "bags/a.mcap", recordings.arm())
    messages = []
    for message in recordings.arm(1, lost_frames=range(20, 30)):
        if message.topic == "/joint_states":
            message = recordings.joints(message.seconds, message.value["position"], stamped=message.seconds + 204)
        if message.topic != "/arm_controller/commands" or message.seconds >= 0.5:
            messages.append(message)
    recordings.write_mcap(tmp_path / "bags/b.mcap", messages)
    return tmp_path / "bags"


def test_inspect_lists_the_topics_and_ends_with_streams_that_run(faulty, cli):
    done = cli("inspect", faulty)
    assert re.search(
        r"compressed +sensor_msgs/msg/CompressedImage +20.0 Hz +72 messages, gaps: 1, of up to 0.550 s", done.out
    )
    assert re.search(r"/joint_states .* 100.0 Hz .* no gap, its stamps are 204.0 s ahead", done.out)
    names = {"gr": gr}
    exec(textwrap.dedent(done.out.partition("Start from:\n")[2]), names)
    batch = gr.make_loader(names["config"]).batch(0)
    assert {"front", "state", "action", "prompt"} <= batch.keys() and batch["action"].shape == (32, 16, 2)


def test_a_topic_s_name_stays_text(tmp_path, cli):
    topic = "/state'\"+1/0#\x1b[2J"
    recordings.write_mcap(tmp_path / "a.mcap", [recordings.command(n / 10, [n], topic) for n in range(9)], "json")
    assert "\x1b" not in cli("inspect", tmp_path).out
    config = eval(json.loads(cli("inspect", tmp_path, "--json").out)["config"])
    assert gr.make_loader(config).batch(0)["state"].max() == 8


def test_inspect_shows_topics_even_if_none_can_be_read(tmp_path, cli):
    grip = recordings.Message("/grip", 0, "lab_msgs/msg/Grip", {})
    done = cli("inspect", recordings.drop_definitions(recordings.write_bag_folder(tmp_path / "run", [grip])))
    assert done.code and "/grip" in done.out and "lab_msgs/msg/Grip.msg" in done.err


def test_validate_says_what_each_fault_costs(faulty, cli):
    lines = [line for line in cli("validate", faulty).out.splitlines() if ".mcap" in line]
    assert all("b.mcap" in line for line in lines)
    for fault in (
        "has a gap of 0.550 s at 0.450 s, which costs 7 steps",
        "'arm_controller/commands.data' starts 0.500 s late, which costs 10 steps",
        "/joint_states has stamps from another clock: its stamps are 204.0 s ahead",
    ):
        assert any(fault in line for line in lines), fault


def test_a_trajectory_is_suggested_as_the_action(tmp_path, cli):
    messages = []
    for step in range(9):
        value = {"joint_names": ["a"], "points": [{"positions": [step + 100.0]}]}
        kind = "trajectory_msgs/msg/JointTrajectory"
        messages += [recordings.Message("/arm/joint_trajectory", step / 10, kind, value)]
        messages += [recordings.joints(step / 10, [step], "a")]
    recordings.write_mcap(tmp_path / "a.mcap", messages)
    batch = gr.make_loader(eval(json.loads(cli("inspect", tmp_path, "--json").out)["config"])).batch(0)
    assert (batch["action"][:, 0] == batch["state"] + 100).all() and batch["action"].shape == (32, 16, 1)
