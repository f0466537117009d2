import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from grain_robot.configs._minestudio.segmentation import decode_mask


@given(
    st.lists(st.integers(-2, 240_000) | st.integers() | st.just("x"), max_size=6),
    st.sampled_from([(360, 640), (45, 80), (224, 224)]),
)
def test_fuzzed_masks_decode_rightly_or_raise(words, size):
    pairs = list(zip(words[::2], words[1::2], strict=False))
    sound = (
        len(words) % 2 == 0 and "x" not in words and all(a >= 1 and n >= 0 and a - 1 + n <= 230_400 for a, n in pairs)
    )
    try:
        mask = decode_mask(" ".join(map(str, words)), size)
    except ValueError:
        assert not sound
    else:
        places = np.arange(1, 230_401).reshape(360, 640)
        full = sum(((a <= places) & (places < a + n) for a, n in pairs), 0 * places) > 0
        assert sound and (mask == cv2.resize(full.astype("u1"), size[::-1], interpolation=cv2.INTER_NEAREST)).all()
