"""The metadata of HDF5 episodes: their names, their attributes, and the arrays that are not steps."""

from typing import Any

from grain_robot.formats.hdf5 import extents, objects
from grain_robot.formats.hdf5.catalog import Catalog
from grain_robot.formats.hdf5.episodes import INNER_ATTRIBUTES
from grain_robot.formats.hdf5.listing import Listing
from grain_robot.storage import documents
from grain_robot.storage.files import Files


def names_of(listing: Listing, episode: int) -> dict[str, Any]:
    return {"file": listing.file_name(episode), "name": listing.name(episode)}


def read_metadata(catalog: Catalog, snapshot: Files, episodes: list[int]) -> list[dict[str, Any]]:
    """Reads some episodes of one file. An episode's attributes override those of `data`, and those the file's."""
    listing = catalog.listing
    if episodes[0] in listing.lost:
        return [names_of(listing, episode) | dict(listing.parts[episode]) for episode in episodes]
    file = listing.file(episodes[0])
    found = []
    with documents.decoding(file), snapshot.opened(file.path) as opened, objects.opened(opened) as root:
        shared = objects.attributes_of(root)
        if listing.groups[episodes[0]].startswith("data/"):
            shared |= objects.attributes_of(objects.find(root, "data"))
        for episode in episodes:
            found.append(names_of(listing, episode) | shared | _stored(root, catalog, episode))
    return [_completed(listing, episode, stored) for episode, stored in zip(episodes, found, strict=True)]


def _stored(root: Any, catalog: Catalog, episode: int) -> dict[str, Any]:
    listing = catalog.listing
    group = objects.find(root, listing.groups[episode])
    found = objects.attributes_of(group)
    if listing.description.own_parts(listing.parts[episode]):  # The group has several episodes.
        described = listing.description.group_of(listing.parts[episode])
        group = objects.find(group, described) if described else None
        found |= objects.attributes_of(group) if objects.is_group(group) else {}
    if objects.is_group(group) and INNER_ATTRIBUTES in listing.kinds[listing.kind_of[episode]].form.marks:
        found |= _inner_attributes(group)
    for name in catalog.constants:
        array = objects.find(root, listing.array_path(episode, name))
        if objects.is_array(array) and 0 not in array.shape and extents.is_all_written(array):
            found[name] = objects.values_of(array)
    return found


def _inner_attributes(top: Any) -> dict[str, Any]:
    """Those of the groups below this one, with names such as `meta/instruction`."""
    found = {}
    for path, node in objects.all_below(top):
        if objects.is_group(node):
            for name, value in objects.attributes_of(node).items():
                found[f"{path}/{name}"] = value
    return found


def _completed(listing: Listing, episode: int, stored: dict[str, Any]) -> dict[str, Any]:
    """What the file holds overrides what its layout adds, and the parts of `files` override both."""
    parts = listing.layout_parts(episode)
    added = {name: text for name, text in parts.items() if not name.startswith("_")}
    if more_metadata := listing.layout_of(episode).metadata:
        added |= more_metadata(parts, stored)
    return added | stored | dict(listing.parts[episode])
