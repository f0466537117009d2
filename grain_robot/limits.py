"""Sizes past which input is refused before anything is allocated for it. docs/limits.md lists them for users."""

RECORD_BYTES = 2 << 30  # One RLDS episode or decoded chunk. Protobuf itself stops here.
STEP_BYTES = 256 << 20  # One decoded image, or one step of one field.
JSON_BYTES = 1 << 30
NESTING = 32
LIST_ITEMS = 1 << 24  # The length of any list that a setting takes.
WINDOW_STEPS = 1 << 16
DIMENSIONS = 1 << 20  # The size to which a key may be padded or tokenised.
EPISODE_STEPS = 1 << 28
ELEMENTS = 1 << 28  # Of a random-access source. Each is an episode, and takes about 100 bytes of memory.
POOLED_RUN = 1 << 10
POOLED_LANES = 1 << 16
SECONDS = 1 << 20  # A delay, an age, or an offset in a window.
LOWEST_RATE = 1e-3  # steps a second
HIGHEST_RATE = 1e5
CHUNK_BYTES = 512 << 20  # One unpacked chunk, or one message, of a recording.
DEFINITION_BYTES = 1 << 20  # The text or descriptors of one type of message, with all that it is made of.
MESSAGE_FIELDS = 1 << 14  # Of one type of message, with those of the messages in it.
FIELD_BYTES_A_MESSAGE = 64 << 10  # On average, of a field of a recording that is no camera.
MIXTURE_BLOCK = 1 << 16
BATCH_SIZE = 1 << 20
BATCH_BYTES = 64 << 30
