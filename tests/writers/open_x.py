"""Writes made-up Open X-Embodiment datasets, with the published schemas of the fields that Octo uses."""

import json
import re
import zlib

import imagecodecs
import numpy as np
import simplejpeg

from grain_robot.sample_data import rlds

# From the TensorFlow Datasets catalog, the datasets' features.json files and Berkeley's release of Bridge. An image
# whose encoding is not published is written as PNG, which is the default of TFDS.
_PUBLISHED = """
fractal20220817_data
    action/gripper_closedness_action:float32[1] action/rotation_delta:float32[3] action/world_vector:float32[3]
    observation/base_pose_tool_reached:float32[7] observation/gripper_closed:float32[1]
    observation/image:jpeg[256x320] observation/natural_language_instruction:text
kuka
    action/gripper_closedness_action:float32[1] action/rotation_delta:float32[3] action/world_vector:float32[3]
    observation/clip_function_input/base_pose_tool_reached:zlib[7] observation/gripper_closed:zlib[1]
    observation/image:jpeg[512x640] observation/natural_language_instruction:text
bridge_dataset
    action:float32[7] language_instruction:text observation/image_0:jpeg[256x256] observation/image_1:jpeg[256x256]
    observation/state:float32[7]
taco_play
    action/rel_actions_world:float32[7] observation/depth_gripper:float32[84x84]
    observation/depth_static:float32[150x200] observation/natural_language_instruction:text
    observation/rgb_gripper:png[84x84] observation/rgb_static:png[150x200] observation/robot_obs:float32[15]
jaco_play
    action/gripper_closedness_action:float32[1] action/world_vector:float32[3]
    observation/end_effector_cartesian_pos:float32[7] observation/image:png[224x224]
    observation/image_wrist:png[224x224] observation/natural_language_instruction:text
berkeley_cable_routing
    action/rotation_delta:float32[3] action/world_vector:float32[3] observation/image:png[128x128]
    observation/natural_language_instruction:text observation/robot_state:float32[7]
    observation/top_image:png[128x128] observation/wrist45_image:png[128x128]
roboturk
    action/gripper_closedness_action:float32[1] action/rotation_delta:float32[3] action/world_vector:float32[3]
    observation/front_rgb:png[480x640] observation/natural_language_instruction:text
nyu_door_opening_surprising_effectiveness
    action/gripper_closedness_action:float32[1] action/rotation_delta:float32[3] action/world_vector:float32[3]
    observation/image:png[720x960] observation/natural_language_instruction:text
viola
    action/gripper_closedness_action:float32 action/rotation_delta:float32[3] action/world_vector:float32[3]
    observation/agentview_rgb:png[224x224] observation/eye_in_hand_rgb:png[224x224]
    observation/gripper_states:float32[1] observation/joint_states:float32[7]
    observation/natural_language_instruction:text
berkeley_autolab_ur5
    action/gripper_closedness_action:float32 action/rotation_delta:float32[3] action/world_vector:float32[3]
    observation/hand_image:png[480x640] observation/image:png[480x640]
    observation/image_with_depth:float32[480x640x1] observation/natural_language_instruction:text
    observation/robot_state:float32[15]
toto
    action/open_gripper:bool action/rotation_delta:float32[3] action/world_vector:float32[3]
    observation/image:png[480x640] observation/natural_language_instruction:text observation/state:float32[7]
language_table
    action:float32[2] observation/effector_translation:float32[2] observation/instruction:int32[512]
    observation/rgb:jpeg[360x640]
stanford_hydra_dataset_converted_externally_to_rlds
    action:float32[7] language_instruction:text observation/image:png[240x320] observation/state:float32[27]
    observation/wrist_image:png[240x320]
austin_buds_dataset_converted_externally_to_rlds
    action:float32[7] language_instruction:text observation/image:png[128x128] observation/state:float32[24]
    observation/wrist_image:png[128x128]
austin_sailor_dataset_converted_externally_to_rlds
    action:float32[7] language_instruction:text observation/image:png[128x128] observation/state:float32[8]
    observation/wrist_image:png[128x128]
austin_sirius_dataset_converted_externally_to_rlds
    action:float32[7] language_instruction:text observation/image:png[84x84] observation/state:float32[8]
    observation/wrist_image:png[84x84]
utaustin_mutex
    action:float32[7] language_instruction:text observation/image:png[128x128] observation/state:float32[24]
    observation/wrist_image:png[128x128]
nyu_franka_play_dataset_converted_externally_to_rlds
    action:float32[15] language_instruction:text observation/depth:int32[128x128x1]
    observation/depth_additional_view:int32[128x128x1] observation/image:png[128x128]
    observation/image_additional_view:png[128x128] observation/state:float32[13]
furniture_bench_dataset_converted_externally_to_rlds
    action:float32[8] language_instruction:text observation/image:jpeg[224x224] observation/state:float32[35]
    observation/wrist_image:jpeg[224x224]
ucsd_kitchen_dataset_converted_externally_to_rlds
    action:float32[8] language_instruction:text observation/image:png[480x640] observation/state:float32[21]
bc_z
    action/future/axis_angle_residual:float32[30] action/future/target_close:int64[10]
    action/future/xyz_residual:float32[30] observation/image:jpeg[171x213]
    observation/natural_language_instruction:text observation/present/axis_angle:float32[3]
    observation/present/sensed_close:float32[1] observation/present/xyz:float32[3]
dlr_edan_shared_control_converted_externally_to_rlds
    action:float32[7] language_instruction:text observation/image:png[360x640] observation/state:float32[7]
iamlab_cmu_pickup_insert_converted_externally_to_rlds
    action:float32[8] language_instruction:text observation/image:png[360x640] observation/state:float32[20]
    observation/wrist_image:png[240x320]
berkeley_fanuc_manipulation
    action:float32[6] language_instruction:text observation/image:png[224x224] observation/state:float32[13]
    observation/wrist_image:png[224x224]
cmu_stretch
    action:float32[8] language_instruction:text observation/image:png[128x128] observation/state:float32[4]
"""
SCHEMAS = {
    name: {
        field: (kind, tuple(map(int, filter(None, sizes.split("x")))))
        for field, kind, sizes in re.findall(r"(\S+):(\w+)\[?([\dx]*)", fields)
    }
    for name, fields in re.findall(r"^(\w+)\n((?: .*\n)+)", _PUBLISHED, re.MULTILINE)
}


def noise(seed, count, size):
    return np.random.default_rng(seed).integers(256, size=(count, *size, 3), dtype=np.uint8)


def _values(kind, shape, steps, seed, frames, image_size):
    rng = np.random.default_rng(seed)
    if kind == "text":
        return [f"task {seed % 7}"] * steps
    if kind in ("png", "jpeg"):
        pixels = frames(seed, steps, image_size or shape)
        if kind == "png":
            return [bytes(imagecodecs.png_encode(each)) for each in pixels]
        return [simplejpeg.encode_jpeg(each, 95, colorsubsampling="420") for each in pixels]
    shape = (10, 12, *shape[2:]) if len(shape) > 1 else shape  # Depth is always small.
    if shape == (512,):  # language_table's instruction
        return np.tile(np.array([*b"push the block", *[0] * 498], kind), (steps, 1))
    values = rng.uniform(-1.5, 1.5, (steps, *shape))
    return values.astype(np.float32) if kind in ("float32", "zlib") else (values > 0).astype(kind)


def write_open_x(root, name, lengths, val=0, frames=noise, image_size=(8, 8)):
    """The last `val` episodes are a split of their own. `image_size=None` gives the published sizes."""
    schema, folder = SCHEMAS[name], root / name / "0.1.0"
    episodes = [
        {
            f"steps/{field}": _values(*schema[field], steps, 100 * number + place, frames, image_size)
            for place, field in enumerate(schema)
        }
        for number, steps in enumerate(lengths)
    ]
    splits = {"train": [episodes[: len(episodes) - val]]} | ({"val": [episodes[-val:]]} if val else {})
    rlds.write_rlds(folder, name, splits)
    packed = [f"steps/{field}" for field, (kind, _) in schema.items() if kind == "zlib"]
    for split, (shard,) in splits.items() if packed else ():
        stored = [each | {key: [zlib.compress(x.tobytes()) for x in each[key]] for key in packed} for each in shard]
        records = (rlds.frame_record(rlds.encode_example(each)) for each in stored)
        (folder / f"{name}-{split}.tfrecord-00000-of-00001").write_bytes(b"".join(records))
    _describe_as_published(folder, packed, splits)
    return folder


def _describe_as_published(folder, packed, splits):
    """Below `observation` and `action`, a key with a slash is one feature, and not a group."""

    def flat(node, path):
        if "featuresDict" not in node:
            node.get("tensor", {}).update({"encoding": "zlib"} if path in packed else {})
            return {path.split("/", 2)[-1]: node}
        children = node["featuresDict"]["features"].items()
        return {key: leaf for name, child in children for key, leaf in flat(child, f"{path}/{name}").items()}

    features = json.loads((folder / "features.json").read_text())
    steps = features["featuresDict"]["features"]["steps"]["sequence"]["feature"]["featuresDict"]["features"]
    for group, node in steps.items():
        if "featuresDict" in node:
            node["featuresDict"]["features"] = flat(node, f"steps/{group}")
    (folder / "features.json").write_text(json.dumps(features))
    info = json.loads((folder / "dataset_info.json").read_text()) | {"version": "0.1.0"}
    for entry in info["splits"]:
        size = (folder / f"{info['name']}-{entry['name']}.tfrecord-00000-of-00001").stat().st_size
        entry["numBytes"] = str(size - 16 * len(splits[entry["name"]][0]))
    (folder / "dataset_info.json").write_text(json.dumps(info))
