"""Index an RLDS dataset or recordings now, rather than on first use."""

import argparse
import os
from typing import Any

from grain_robot.errors import DatasetError, abridged


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="the dataset's folder or URL")
    parser.add_argument(
        "--out",
        metavar="FOLDER",
        default=os.environ.get("GRAIN_ROBOT_INDEX") or None,
        help="a shared folder or URL to put it in; hosts find it there through GRAIN_ROBOT_INDEX",
    )


def run(args: argparse.Namespace) -> None:
    from grain_robot.formats.finding import locate_dataset, readable
    from grain_robot.formats.opening import naming, refuse_lost
    from grain_robot.formats.rlds.index import ensure_index
    from grain_robot.formats.rlds.scan import RldsScan
    from grain_robot.formats.rlds.source import RldsSource
    from grain_robot.formats.table import RECORDINGS, RLDS
    from grain_robot.storage.paths import locate

    root, format_ = readable(locate_dataset(args.path))
    if format_ is RECORDINGS:
        _index_recordings(root, args.out)
        return
    if format_ is not RLDS:
        print(f"{root} is neither RLDS nor recordings, and needs no index.")
        return
    with naming(root):
        scan = RldsScan(root)
    for file in scan.files:
        if file not in scan.listing:
            raise DatasetError(f"The shard {scan.root / file} is missing. Finish the download.")
    index = ensure_index(scan, args.out and locate(args.out))
    source = RldsSource(scan, index)
    refuse_lost(source, range(len(source.episode_lengths)))
    print(f"{len(source.episode_lengths)} episodes and {len(source)} steps are indexed in {index}")
    if args.out:
        print(f"Set GRAIN_ROBOT_INDEX={locate(args.out)} on every host.")


def _index_recordings(root: Any, out: str | None) -> None:
    from grain_robot.formats.table import open_catalog
    from grain_robot.storage.paths import locate

    catalog = open_catalog([root], shared_index=locate(out) if out else None)
    if lost := list(catalog.source_info.lost.values()):
        raise DatasetError(f"{abridged(lost)} The other recordings are indexed.")
    print(f"{len(catalog.recordings)} recordings are indexed in {catalog.recordings[0].job.index.parent}")
    if out:
        print(f"Set GRAIN_ROBOT_INDEX={locate(out)} on every host.")
