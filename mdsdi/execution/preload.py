"""Imported by the fork server alone, so that its workers share the seconds that importing torch takes."""

import gc
from importlib import import_module

# Imports make many objects that never die. The collector would walk them here, and again in each worker.
gc.disable()
import_module("mdsdi.training.worker")
import_module("torch._dynamo")  # every optimizer imports it
gc.freeze()
gc.enable()
