"""Image and video codecs. Every call runs on the calling thread alone, without the GIL."""

import importlib

_LIBRARIES = ("av", "cv2", "imagecodecs", "simplejpeg")


def versions() -> dict[str, object]:
    """The versions of the libraries that decide a decoded and resized frame's pixels."""
    modules = {name: importlib.import_module(name) for name in _LIBRARIES}
    return {name: module.__version__ for name, module in modules.items()} | modules["av"].library_versions
