"""The processes of one run, and how they divide rows."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor


class ProcessGroup(Protocol):
    """An `accelerate.Accelerator` is one."""

    @property
    def num_processes(self) -> int: ...
    @property
    def process_index(self) -> int: ...
    def reduce(self, tensor: "Tensor", reduction: str) -> "Tensor": ...
    def gather(self, tensor: "Tensor") -> "Tensor": ...


def own_share(rows: int, processes: ProcessGroup | None) -> range:
    """This process's positions. Shares are equal, so the last may reach past the rows: repeat the last row there."""
    count, index = (processes.num_processes, processes.process_index) if processes else (1, 0)
    share = -(-rows // count)
    return range(index * share, (index + 1) * share)
