"""Why a method cannot make a run. One run is refused for it; a grid shows the reason in that row and goes on."""

from mdsdi.util.errors import UserError


class UnsuitableError(UserError):
    """`reason` is a few words that fit a table's cell, such as "needs pixels"."""

    def __init__(self, message: str, reason: str = "cannot run") -> None:
        super().__init__(message)
        self.reason = reason
