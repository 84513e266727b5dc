"""Theorem 1 on a discrete problem, exactly: an invariant representation loses domain-specific label information.

The label Y is a fair bit. An image is (shape, background). In both domains the shape shows Y correctly three
times in four. In domain 1 the background is one of two colours and shows Y nine times in ten; in domain 2 it
is a third colour. An image's two views X1 and X2 share its label and its shape.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import product
from math import log2
from typing import NamedTuple


class World(NamedTuple):
    y: int
    shape: int
    background: int

    @property
    def x1(self) -> tuple[int, int]:
        return self.shape, self.background

    @property
    def x2(self) -> tuple[int, int]:
        return self.shape, 2


Variable = Callable[[World], Hashable]
PROBABILITY = {
    World(y, shape, background): 0.5 * (0.75 if shape == y else 0.25) * (0.9 if background == y else 0.1)
    for y, shape, background in product((0, 1), repeat=3)
}
IMAGES = [(shape, background) for shape in (0, 1) for background in (0, 1, 2)]


def entropy(*variables: Variable) -> float:
    joint: dict[Hashable, float] = defaultdict(float)
    for world, probability in PROBABILITY.items():
        joint[tuple(variable(world) for variable in variables)] += probability
    return -sum(probability * log2(probability) for probability in joint.values())


def information(a: Variable, b: Variable, given: Variable = lambda world: None) -> float:
    """I(a; b | given), in bits."""
    return entropy(a, given) + entropy(b, given) - entropy(a, b, given) - entropy(given)


def label(world: World) -> int:
    return world.y


def best_invariant_information() -> float:
    """The most that any encoder keeps about Y, among all that give an image's two views the same code."""

    def kept(encoder: dict[tuple[int, int], int]) -> float:
        return information(lambda world: encoder[world.x1], label)

    encoders = (dict(zip(IMAGES, codes, strict=True)) for codes in product(range(4), repeat=len(IMAGES)))
    return max(kept(code) for code in encoders if all(code[world.x1] == code[world.x2] for world in PROBABILITY))


def main() -> None:
    specific = information(lambda world: world.x1, label, given=lambda world: world.x2)
    print(f"I(X1; Y)       all that domain 1 tells    {information(lambda world: world.x1, label):.4f} bits")
    print(f"I(Z_I; Y)      the best invariant code    {best_invariant_information():.4f} bits")
    print(f"I(X1; Y | X2)  specific to domain 1       {specific:.4f} bits")


if __name__ == "__main__":
    main()
