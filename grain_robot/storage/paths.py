"""Turns what users type into locations, and names the cache folder."""

import os
import re
import urllib.request

from grain_robot.errors import ConfigError
from grain_robot.storage.bucket import Bucket
from grain_robot.storage.local import Local
from grain_robot.storage.location import Location, PathLike


def locate(path: PathLike | Location) -> Location:
    if isinstance(path, Location):
        return path
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ConfigError(f"Expected a path or URL, not {path!r}.")
    text = os.fspath(path)
    if url := re.fullmatch(r"(s3|gs):/+([^/].*?)/*", text, re.IGNORECASE):  # pathlib leaves one slash of the two
        return Bucket(f"{url[1].lower()}://{re.sub('/+', '/', url[2])}")
    if url := re.fullmatch(r"hf:/+(.*?)/*", text, re.IGNORECASE):
        from grain_robot.storage.hub.location import Hub  # It needs this module for its cache.

        return Hub(f"hf://{re.sub('/+', '/', url[1])}")
    if text.startswith("file://"):
        text = urllib.request.url2pathname(text.removeprefix("file://"))
    elif page := re.match(r"https?://(?:huggingface|hf)\.co/(datasets/[^/]+/[^/?#]+)", text, re.IGNORECASE):
        raise ConfigError(f"{text} is a web page. Its dataset is hf://{page[1]}.")
    elif re.match(r"[A-Za-z][A-Za-z0-9+]+://", text):
        raise ConfigError(f"Cannot read {text}: only gs://, s3:// and hf:// URLs are supported. Download or mount it.")
    return Local(os.path.abspath(os.path.expanduser(text)))


def cache_folder() -> Local:
    """Where indexes and the copies of buckets' tables are kept."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = locate(os.environ.get("GRAIN_ROBOT_CACHE") or os.path.join(user_cache, "grain_robot"))
    if not isinstance(folder, Local):
        raise ConfigError(f"The cache folder must be local, not {folder}. GRAIN_ROBOT_INDEX may name a bucket.")
    return folder
