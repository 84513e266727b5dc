"""The linear probe, with its weights pulled towards the head from the classes' names, and not towards zero."""

from dataclasses import dataclass

from mdsdi.methods import class_names, probe


@dataclass(frozen=True)
class Settings(class_names.Settings, probe.Settings):
    pass


class ProbeNearNames(probe.LinearProbe):
    pass
