"""Constants that the group kernels share with their callers."""

# Key type tags in the high word of a fingerprint. A short string has its length there.
INTEGER_TAG = 1 << 62
LONG_TEXT_TAG = 1 << 63
# The number of adjacent features per vector.
LANE_COUNT = 4
