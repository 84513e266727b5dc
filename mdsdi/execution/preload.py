"""The training stack. The fork server imports it once for all its workers; a spawned worker does so itself."""

from contextlib import suppress
from importlib import import_module

from mdsdi.errors import UserError
from mdsdi.spec.code_digest import module_digests
from mdsdi.spec.identity import RUN
from mdsdi.util.machine import uncollected

with uncollected():
    import_module("mdsdi.training.worker")
    import_module("torch._dynamo")  # every optimizer imports it
    with suppress(UserError):  # the run that needs a broken file reports it
        module_digests([RUN])  # each worker checks its code against the run's key, and would parse these again
