"""As much of H.264's headers as tells whether a picture is missing or reordered (ITU-T H.264, 7.3 and 8.2.1)."""

from typing import NamedTuple

from grain_robot.codecs import nal
from grain_robot.codecs.nal import Bits

_OTHER_SLICE = 1
_IDR_SLICE = 5
_SEQUENCE_SET = 7
_PICTURE_SET = 8
_HIGH_PROFILES = frozenset({44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244})
_B_SLICES = (1, 6)
_SLICE_HEADER_BYTES = 40
_ORDER_IN_SLICES, _ORDER_BY_CYCLE = 0, 1  # Otherwise pictures are shown as they are stored.


class _Cycle(NamedTuple):
    """The steps in picture order that repeat."""

    is_exact: bool  # Otherwise each slice has a correction.
    offset_of_unreferenced: int
    steps: list[int]

    def order(self, frames_since_idr: int, is_reference: bool) -> int:
        order = 0
        if not is_reference:
            order = self.offset_of_unreferenced
            frames_since_idr = max(0, frames_since_idr - 1)
        if self.steps:
            cycles, rest = divmod(frames_since_idr, len(self.steps))
            order += cycles * sum(self.steps) + sum(self.steps[:rest])
        return order


class _Sequence(NamedTuple):
    has_separate_planes: bool
    number_bits: int
    order_bits: int  # 0 if slices do not give their order.
    cycle: _Cycle | None
    may_have_fields: bool


class _Picture(NamedTuple):
    number: int  # frame_num, without its wrapping around.
    is_reference: bool
    order: int


class Headers:
    """Reads the units of one stream, in order. What it cannot read raises ValueError."""

    def __init__(self) -> None:
        self._sequences: dict[int, _Sequence] = {}
        self._sequence_ids: dict[int, int] = {}  # By the id of a picture parameter set.
        self._previous: _Picture | None = None

    @staticmethod
    def is_parameter_set(unit: bytes) -> bool:
        return unit[0] & 31 in (_SEQUENCE_SET, _PICTURE_SET)

    @staticmethod
    def is_slice(unit: bytes) -> bool:
        return _OTHER_SLICE <= unit[0] & 31 <= _IDR_SLICE

    @staticmethod
    def starts_picture(unit: bytes) -> bool:
        return unit[1:2] >= b"\x80"

    def forget_previous(self) -> None:
        self._previous = None

    def read_parameter_set(self, unit: bytes) -> tuple[int, int]:
        """Returns its kind and id. A set sorts after those that it needs."""
        kind = unit[0] & 31
        bits = Bits(unit[1:])
        if kind == _PICTURE_SET:
            set_id = bits.unsigned(255)
            self._sequence_ids[set_id] = bits.unsigned(31)
        else:
            profile = bits.take(24) >> 16
            set_id = bits.unsigned(31)
            self._sequences[set_id] = _sequence(bits, profile)
        return kind, set_id

    def read_slice(self, unit: bytes) -> nal.Slice:
        """Takes the first slice of each picture."""
        kind = unit[0] & 31
        nal.require(kind in (_OTHER_SLICE, _IDR_SLICE))  # FFmpeg cannot decode partitioned slices.
        is_idr = kind == _IDR_SLICE
        is_reference = bool(unit[0] & 0x60)
        bits = Bits(unit[1:_SLICE_HEADER_BYTES])
        bits.take(1)  # first_mb_in_slice
        slice_type = bits.unsigned(9)
        sequence = self._sequences.get(self._sequence_ids.get(bits.unsigned(255), -1))
        if sequence is None:
            raise ValueError("the video lacks its parameter sets")
        if sequence.has_separate_planes:
            bits.take(2)
        number = bits.take(sequence.number_bits)
        if sequence.may_have_fields and bits.take(1):
            raise ValueError("the video is interlaced")

        previous = self._previous
        if is_idr:
            nal.require(number == 0 and is_reference)
            bits.unsigned(65535)  # idr_pic_id
        elif previous is not None:
            number = previous.number + (number - previous.number) % (1 << sequence.number_bits)
        order = _order(bits, sequence, number, is_reference)
        self._previous = _Picture(number, is_reference, order)
        if is_idr or previous is None:
            return nal.Slice(is_key=is_idr, follows=previous is not None)

        # Only pictures that others may refer to are counted, so the loss of any other is neither seen nor felt.
        if number != previous.number + previous.is_reference:
            return nal.Slice(is_key=False, follows=False)
        step = order - previous.order
        if sequence.order_bits:
            step = nal.distance(previous.order, order, sequence.order_bits)
        # A lost IDR picture also makes the order go back, but a B slice rarely comes next.
        return nal.Slice(is_key=False, follows=step > 0, is_reordered=step < 0 and slice_type in _B_SLICES)


def _order(bits: Bits, sequence: _Sequence, number: int, is_reference: bool) -> int:
    if sequence.order_bits:
        return bits.take(sequence.order_bits)
    if sequence.cycle is None:
        return 2 * number + is_reference
    order = sequence.cycle.order(number, is_reference)
    if not sequence.cycle.is_exact:
        order += bits.signed()
    return order


def _sequence(bits: Bits, profile: int) -> _Sequence:
    has_separate_planes = False
    if profile in _HIGH_PROFILES:
        has_full_colour = bits.unsigned(3) == 3
        has_separate_planes = has_full_colour and bool(bits.take(1))
        bits.skip_codes(2)  # The bit depths.
        bits.take(1)  # qpprime_y_zero_transform_bypass_flag
        if bits.take(1):
            _skip_scaling_lists(bits, 12 if has_full_colour else 8)
    number_bits = 4 + bits.unsigned(12)
    order_type = bits.unsigned(2)
    order_bits = 0
    cycle = None
    if order_type == _ORDER_IN_SLICES:
        order_bits = 4 + bits.unsigned(12)
    elif order_type == _ORDER_BY_CYCLE:
        is_exact = bool(bits.take(1))
        offset_of_unreferenced = bits.signed()
        bits.signed()  # offset_for_top_to_bottom_field
        steps = [bits.signed() for _ in range(bits.unsigned(255))]
        cycle = _Cycle(is_exact, offset_of_unreferenced, steps)
    bits.unsigned(16)  # max_num_ref_frames
    bits.take(1)  # gaps_in_frame_num_value_allowed_flag
    width = 16 * (1 + bits.unsigned())
    height = 16 * (1 + bits.unsigned())
    may_have_fields = not bits.take(1)
    if may_have_fields:
        height *= 2
    nal.require_within_limit(height, width)
    return _Sequence(has_separate_planes, number_bits, order_bits, cycle, may_have_fields)


def _skip_scaling_lists(bits: Bits, count: int) -> None:
    for number in range(count):
        if not bits.take(1):
            continue
        scale = 8
        for _ in range(16 if number < 6 else 64):
            scale = (scale + bits.signed()) % 256
            if scale == 0:  # The rest of the list is left out.
                break
