"""Sizes past which input is refused before anything is allocated for it. docs/limits.md lists them for users."""

RECORD_BYTES = 2 << 30  # One RLDS episode or decoded chunk. Protobuf itself stops here.
STEP_BYTES = 256 << 20  # One decoded image, or one step of one field.
JSON_BYTES = 1 << 30
NESTING = 32
LIST_ITEMS = 1 << 24  # The length of any list that a setting takes.
WINDOW_STEPS = 1 << 16
DIMENSIONS = 1 << 20  # The size to which a key may be padded or tokenised.
EPISODE_STEPS = 1 << 28
POOLED_RUN = 1 << 10
POOLED_LANES = 1 << 16
BATCH_SIZE = 1 << 20
BATCH_BYTES = 64 << 30
