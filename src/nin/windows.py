"""The arithmetic of a sliding window, without PyTorch."""


def positions(length: int, window: int, stride: int, padding: int, ceil: bool = False) -> int:
    """How many places a window has along one side. `ceil` keeps a last one that hangs over, if it starts inside."""
    room = length + 2 * padding - window
    if not ceil:
        return room // stride + 1
    steps = -(-room // stride)
    last_inside = (length + padding - 1) // stride
    return min(steps, last_inside) + 1
