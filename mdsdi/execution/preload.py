"""The training stack. The fork server imports it once for all its workers; a spawned worker does so itself."""

import gc
from importlib import import_module

# Imports make many objects that never die. The collector would walk them here, and again in each worker.
gc.disable()
import_module("mdsdi.training.worker")
import_module("torch._dynamo")  # every optimizer imports it
gc.freeze()
gc.enable()
