"""As much of H.265's headers as tells whether a picture is missing or reordered (ITU-T H.265, 7.3 and 7.4.8).

A picture's *references* are the earlier stored pictures that it or a later one needs, each given by how much later it
is shown than the picture itself.
"""

from typing import NamedTuple

from grain_robot.codecs import nal
from grain_robot.codecs.nal import Bits

_VIDEO_SET = 32
_SEQUENCE_SET = 33
_PICTURE_SET = 34
_LEADING = range(6, 10)  # Stored after a key frame, and shown before it.
_KEYS = range(16, 22)
_IDR = (19, 20)
_CRA = 21  # The only key frame that goes on counting.
_SLICE_HEADER_BYTES = 96
_MOST_REFERENCES = 16


class _Sequence(NamedTuple):
    video_id: int
    has_separate_planes: bool
    order_bits: int
    may_reorder: bool
    reference_sets: list[list[int]]


class _PictureSet(NamedTuple):
    sequence_id: int
    has_output_flag: bool
    extra_bits: int


class Headers:
    """Reads the units of one stream, in order. What it cannot read raises ValueError."""

    def __init__(self) -> None:
        self._video_ids: set[int] = set()
        self._sequences: dict[int, _Sequence] = {}
        self._picture_sets: dict[int, _PictureSet] = {}
        self._previous_order: int | None = None

    @staticmethod
    def is_parameter_set(unit: bytes) -> bool:
        return _VIDEO_SET <= _kind(unit) <= _PICTURE_SET and _is_base_layer(unit)

    @staticmethod
    def is_slice(unit: bytes) -> bool:
        return _kind(unit) < _VIDEO_SET and _is_base_layer(unit)

    @staticmethod
    def starts_picture(unit: bytes) -> bool:
        return unit[2:3] >= b"\x80"

    def forget_previous(self) -> None:
        self._previous_order = None

    def read_parameter_set(self, unit: bytes) -> tuple[int, int]:
        """Returns its kind and id. A set sorts after those that it needs."""
        kind = _kind(unit)
        bits = Bits(unit[2:])
        if kind == _VIDEO_SET:
            set_id = bits.take(4)
            self._video_ids.add(set_id)
        elif kind == _SEQUENCE_SET:
            set_id, sequence = _sequence(bits)
            self._sequences[set_id] = sequence
        else:
            set_id = bits.unsigned(63)
            sequence_id = bits.unsigned(15)
            bits.take(1)  # dependent_slice_segments_enabled_flag
            self._picture_sets[set_id] = _PictureSet(sequence_id, bool(bits.take(1)), bits.take(3))
        return kind, set_id

    def read_slice(self, unit: bytes) -> nal.Slice:
        """Takes the first slice of each picture."""
        kind = _kind(unit)
        is_key = kind in _KEYS
        nal.require(is_key or kind < _LEADING.stop)  # The others are reserved.
        bits = Bits(unit[2:_SLICE_HEADER_BYTES])
        bits.take(1 + is_key)  # first_slice_segment_in_pic_flag, no_output_of_prior_pics_flag
        picture_set, sequence = self._sets_of(bits.unsigned(63))
        bits.take(picture_set.extra_bits)
        bits.unsigned(2)  # slice_type
        bits.take(picture_set.has_output_flag + 2 * sequence.has_separate_planes)
        order = 0
        references: list[int] = []
        if kind not in _IDR:
            order = bits.take(sequence.order_bits)
            references = _references_of_slice(bits, sequence.reference_sets)

        previous_order = self._previous_order
        self._previous_order = order
        if kind in _LEADING or max(references, default=0) > 0:
            nal.require(sequence.may_reorder)
            return nal.Slice(is_key, follows=False, is_reordered=True)
        if previous_order is None:
            return nal.Slice(is_key, follows=False)
        if is_key and kind != _CRA:
            return nal.Slice(is_key, follows=True)
        # Some encoders count in longer steps. Then nothing is missing if the nearest reference is the previous picture.
        step = nal.distance(previous_order, order, sequence.order_bits)
        return nal.Slice(is_key, follows=step == 1 or references[:1] == [-step])

    def _sets_of(self, set_id: int) -> tuple[_PictureSet, _Sequence]:
        picture_set = self._picture_sets.get(set_id)
        if picture_set is not None:
            sequence = self._sequences.get(picture_set.sequence_id)
            if sequence is not None and sequence.video_id in self._video_ids:
                return picture_set, sequence
        raise ValueError("the video lacks its parameter sets")


def _kind(unit: bytes) -> int:
    return unit[0] >> 1 & 63


def _is_base_layer(unit: bytes) -> bool:
    """Other layers hold such things as transparency or a second view."""
    return unit[0] & 1 == 0 and unit[1:2] < b"\x08"


def _sequence(bits: Bits) -> tuple[int, _Sequence]:
    video_id = bits.take(4)
    sub_layers = bits.take(3)  # Besides the first.
    bits.take(1)  # sps_temporal_id_nesting_flag
    _skip_profiles(bits, sub_layers)
    set_id = bits.unsigned(15)
    has_full_colour = bits.unsigned(3) == 3
    has_separate_planes = has_full_colour and bool(bits.take(1))
    width = bits.unsigned()
    height = bits.unsigned()
    nal.require_within_limit(height, width)
    if bits.take(1):
        bits.skip_codes(4)  # The margins to crop.
    bits.skip_codes(2)  # The bit depths.
    order_bits = 4 + bits.unsigned(12)
    if bits.take(1):
        bits.skip_codes(3 * sub_layers)  # Only the last sub-layer's buffering counts.
    bits.unsigned()  # sps_max_dec_pic_buffering_minus1
    may_reorder = bits.unsigned() > 0
    bits.unsigned()  # sps_max_latency_increase_plus1
    bits.skip_codes(6)  # The sizes of blocks.
    has_scaling = bits.take(1)
    if has_scaling and bits.take(1):
        _skip_scaling_lists(bits)
    bits.take(2)  # amp_enabled_flag, sample_adaptive_offset_enabled_flag
    if bits.take(1):  # pcm_enabled_flag
        bits.take(8)
        bits.skip_codes(2)
        bits.take(1)
    reference_sets: list[list[int]] = []
    for _ in range(bits.unsigned(64)):
        reference_sets.append(_references(bits, reference_sets, is_in_slice=False))
    return set_id, _Sequence(video_id, has_separate_planes, order_bits, may_reorder, reference_sets)


def _skip_profiles(bits: Bits, sub_layers: int) -> None:
    bits.take(96)
    length = 0
    for _ in range(sub_layers):
        length += 88 * bits.take(1)  # It has a profile.
        length += 8 * bits.take(1)  # It has a level.
    if sub_layers:
        length += 2 * (8 - sub_layers)
    bits.take(length)


def _skip_scaling_lists(bits: Bits) -> None:
    for lists, length in ((6, 16), (6, 64), (6, 65), (2, 65)):
        for _ in range(lists):
            is_written_out = bits.take(1)
            bits.skip_codes(length if is_written_out else 1)


def _references_of_slice(bits: Bits, reference_sets: list[list[int]]) -> list[int]:
    is_in_sequence = bits.take(1)
    if not is_in_sequence:
        return _references(bits, reference_sets, is_in_slice=True)
    number = bits.take((len(reference_sets) - 1).bit_length())
    nal.require(number < len(reference_sets))
    return reference_sets[number]


def _references(bits: Bits, earlier_sets: list[list[int]], is_in_slice: bool) -> list[int]:
    """Those shown before the picture and then those shown after it, each from the nearest on."""
    if earlier_sets and bits.take(1):
        back = 1
        if is_in_slice:
            back += bits.unsigned(len(earlier_sets) - 1)
        return _shifted_references(bits, earlier_sets[-back])
    count_before = bits.unsigned(_MOST_REFERENCES)
    count_after = bits.unsigned(_MOST_REFERENCES)
    references = []
    for direction, count in ((-1, count_before), (1, count_after)):
        reference = 0
        for _ in range(count):
            reference += direction * (1 + bits.unsigned())
            bits.take(1)  # Whether this picture itself uses it.
            references.append(reference)
    return references


def _shifted_references(bits: Bits, model: list[int]) -> list[int]:
    """References that are given as some of another picture's, and that picture itself."""
    is_back = bits.take(1)
    shift = 1 + bits.unsigned()
    if is_back:
        shift = -shift
    references = []
    for reference in [*model, 0]:
        is_used = bits.take(1)
        is_kept = is_used or bits.take(1)
        if is_kept and reference + shift != 0:
            references.append(reference + shift)
    return sorted(references, key=lambda reference: (reference > 0, abs(reference)))
