"""Filters, derived fields, windows and batch transforms. Knows no format."""

from grain_robot.transforms.actions import AbsoluteActions, DeltaActions
from grain_robot.transforms.agent_actions import AgentActions, EnvActions
from grain_robot.transforms.augment import AddNoise, ColorJitter, RandomCrop
from grain_robot.transforms.base import RandomTransform, Transform
from grain_robot.transforms.chance import Keys
from grain_robot.transforms.chunk import Window
from grain_robot.transforms.derive import ActionsFromStates, BinarizeGripper, Derive, GripperFromCommands
from grain_robot.transforms.filters import EveryNth, SkipUnlabelled, Trim, Where
from grain_robot.transforms.layout import Cast, Concatenate, Drop, FillCamera, PadDimensions, Rename, Select
from grain_robot.transforms.normalize import Normalize, Unnormalize
from grain_robot.transforms.per_sample import PerSample
from grain_robot.transforms.poses import AbsolutePoses, RelativePoses
from grain_robot.transforms.splits import Split
from grain_robot.transforms.tokenize import Tokenize

__all__ = [
    "AbsoluteActions",
    "AbsolutePoses",
    "ActionsFromStates",
    "AddNoise",
    "AgentActions",
    "BinarizeGripper",
    "Cast",
    "ColorJitter",
    "Concatenate",
    "DeltaActions",
    "Derive",
    "Drop",
    "EnvActions",
    "EveryNth",
    "FillCamera",
    "GripperFromCommands",
    "Keys",
    "Normalize",
    "PadDimensions",
    "PerSample",
    "RandomCrop",
    "RandomTransform",
    "RelativePoses",
    "Rename",
    "Select",
    "SkipUnlabelled",
    "Split",
    "Tokenize",
    "Transform",
    "Trim",
    "Unnormalize",
    "Where",
    "Window",
]
