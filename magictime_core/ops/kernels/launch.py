"""Launch arithmetic. Triton's own helpers cost microseconds a call, and a step makes thousands."""


def tiles(count: int, size: int) -> int:
    return -(-count // size)


def padded(count: int) -> int:
    """The smallest tile side that holds `count`: a power of two, and at least the 16 that matrix units need."""
    return max(16, 1 << (count - 1).bit_length())
