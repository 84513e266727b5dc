"""Settings that count steps."""

from dataclasses import field


def warm_up(default: int) -> int:
    """Declare a number of steps that suits a budget of 5,000. With grid.scale_warmups a shorter one shortens it."""
    return field(default=default, metadata={"warm_up": True})
