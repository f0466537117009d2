"""Chooses the way to read a dataset's files from where the dataset is."""

from grain_robot.storage.bucket import Bucket
from grain_robot.storage.bucket_files import BucketFiles
from grain_robot.storage.files import Files
from grain_robot.storage.hub.location import Hub, HubFiles
from grain_robot.storage.location import Location
from grain_robot.storage.snapshot import Snapshot


def files_at(root: Location, share: float = 1) -> Files:
    """The files below a root. For a local folder, `share` is passed to `Snapshot`."""
    if isinstance(root, Bucket):
        return BucketFiles(root)
    return HubFiles(root) if isinstance(root, Hub) else Snapshot(share)
