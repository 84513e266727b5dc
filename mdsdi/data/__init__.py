"""From sources to stored datasets, splits and batches. Only `loading` and `transforms` import torch."""
