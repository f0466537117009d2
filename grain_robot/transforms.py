"""The stages that go in a config's `filters`, `derived` and `transforms`. They work with every format.

Filters choose the steps at which samples are cut, derived fields are computed from whole episodes, and transforms
change a batch after it is read.

Example:
    ```python
    config = gr.configs.chunks("data/bridge", {"observation/image_0": 0, "action": range(4)})
    config.derived = (T.BinarizeGripper("action"),)
    config.filters = (T.Trim(end=3),)
    config.transforms = (T.RandomCrop("observation/image_0"),)
    batch = gr.make_loader(config).batch(0)
    ```
"""

from grain_robot.batch.actions import AbsoluteActions, DeltaActions
from grain_robot.batch.agent_actions import AgentActions, EnvActions
from grain_robot.batch.augment import AddNoise, ColorJitter, RandomCrop
from grain_robot.batch.base import RandomTransform, Transform
from grain_robot.batch.cast import Cast
from grain_robot.batch.choose import Choose
from grain_robot.batch.dimensions import PadDimensions, TakeDimensions
from grain_robot.batch.dropout import Dropout
from grain_robot.batch.fill_camera import FillCamera
from grain_robot.batch.layout import Concatenate, Drop, Rename, Select
from grain_robot.batch.normalize import Normalize, Unnormalize
from grain_robot.batch.per_sample import PerSample
from grain_robot.batch.poses import AbsolutePoses, RelativePoses
from grain_robot.batch.tokenize import Tokenize
from grain_robot.core.randomness import Keys
from grain_robot.episodes.derive import ActionsFromStates, BinarizeGripper, Derive, GripperFromCommands
from grain_robot.episodes.filters import EveryNth, SkipUnlabelled, Trim, Where
from grain_robot.episodes.join import Join
from grain_robot.episodes.splits import Split
from grain_robot.episodes.steps import Keep, KeepRanges, NonIdle
from grain_robot.readers.seconds import Seconds
from grain_robot.readers.window import Window

__all__ = [
    "AbsoluteActions",
    "AbsolutePoses",
    "ActionsFromStates",
    "AddNoise",
    "AgentActions",
    "BinarizeGripper",
    "Cast",
    "Choose",
    "ColorJitter",
    "Concatenate",
    "DeltaActions",
    "Derive",
    "Drop",
    "Dropout",
    "EnvActions",
    "EveryNth",
    "FillCamera",
    "GripperFromCommands",
    "Join",
    "Keep",
    "KeepRanges",
    "Keys",
    "NonIdle",
    "Normalize",
    "PadDimensions",
    "PerSample",
    "RandomCrop",
    "RandomTransform",
    "RelativePoses",
    "Rename",
    "Seconds",
    "Select",
    "SkipUnlabelled",
    "Split",
    "TakeDimensions",
    "Tokenize",
    "Transform",
    "Trim",
    "Unnormalize",
    "Where",
    "Window",
]
