"""Image and video codecs. Every call runs on the calling thread alone, without the GIL."""
