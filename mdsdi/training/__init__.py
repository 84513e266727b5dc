"""Training one run, and carrying out many. Only the modules that train import torch."""
