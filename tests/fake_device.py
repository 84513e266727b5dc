"""A stand-in for a GPU. Its tensors call themselves `meta` but hold real values, so a whole run can use it.

Like CUDA, it refuses to mix with the host's tensors. Within `in_a_step` it also refuses all that waits for a GPU.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
DEVICE = torch.device("meta")
# The host needs their values, or the size of their result.
READS_BACK = "_local_scalar_dense nonzero masked_select _unique2 unique_dim unique_consecutive bincount equal".split()
READS_BACK += ["_linalg_check_errors"]
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


class DeviceFault(Exception):
    pass


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, real):
        layout = {"strides": real.stride(), "storage_offset": real.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, real.shape, dtype=real.dtype, device=DEVICE, **layout)
        tensor.real_values = real
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise DeviceFault("a tensor outlived its device")

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        self.real_values = other.real_values

    def __repr__(self):
        return f"OnDevice({self.real_values})"


class FakeDevice(TorchDispatchMode):
    stepping = False
    has_float64 = True

    def waits(self, what):
        if self.stepping:
            raise DeviceFault(f"{what} makes the host wait for the device, inside a step")

    @contextmanager
    def in_a_step(self):
        self.stepping = True
        try:
            yield
        finally:
            self.stepping = False

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options, name = dict(options or {}), function.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
        ours = {id(tensor.real_values): tensor for tensor in tensors if isinstance(tensor, OnDevice)}
        target = options.get("device")
        there = bool(ours) if target is None else torch.device(target) == DEVICE
        if name == "copy_":
            there = isinstance(arguments[0], OnDevice)
        if name in ("_to_copy", "copy_"):
            source = isinstance(arguments[name == "copy_"], OnDevice)
            if source != there and (source or not (options.get("non_blocking") or arguments[2:3] == (True,))):
                self.waits("a copy")
        elif ours:
            self._check(function, name, arguments, tensors)
        if target is not None:
            options["device"] = torch.device("cpu")
        arguments, options = tree_map(lambda x: x.real_values if isinstance(x, OnDevice) else x, (arguments, options))
        result = function(*arguments, **options)
        if there and not self.has_float64 and torch.float64 in [getattr(x, "dtype", None) for x in tree_leaves(result)]:
            raise DeviceFault(f"{name} gives float64, which this device lacks")
        return tree_map(lambda x: self._wrapped(x, ours, function), result) if there else result

    def _check(self, function, name, arguments, tensors):
        if name in READS_BACK or function is aten.repeat_interleave.Tensor:
            self.waits(name)
        indices = [index for index in arguments[1] if index is not None] if name in INDEXING else []
        if any(index.dtype == torch.bool or not isinstance(index, OnDevice) for index in indices):
            self.waits("an index that is a mask or on the host")
        allowed = {id(index) for index in indices if isinstance(arguments[0], OnDevice)}
        if any(not isinstance(tensor, OnDevice) and tensor.dim() and id(tensor) not in allowed for tensor in tensors):
            raise DeviceFault(f"{name} mixes the device's tensors with the host's")

    @staticmethod
    def _wrapped(value, inputs, function):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in inputs or not function._schema.is_mutable:
            return OnDevice(value)
        tensor = inputs[id(value)]
        if torch.Tag.inplace_view in function.tags:  # such as unsqueeze_
            with torch._C._DisableTorchDispatch():
                tensor.as_strided_(value.shape, value.stride(), value.storage_offset())
        return tensor


class _FromPython(TorchFunctionMode):
    """These reach no dispatcher when their device is `meta`."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        if function is torch.Tensor.quantile:  # its ranks are float64 on every device but the real mps
            with mock.patch.object(self.device, "has_float64", True):
                return function(*arguments, **options)
        if function is torch.Tensor.numpy and options.get("force"):
            return arguments[0].detach().cpu().numpy()
        if function is torch.Tensor.new_tensor:
            options = {"dtype": arguments[0].dtype, "device": arguments[0].device} | options
            function, arguments = torch.tensor, arguments[1:]
        if function in (torch.tensor, torch.as_tensor) and options.get("device") == DEVICE:
            return function(*arguments, **options | {"device": None}).to(DEVICE)
        return function(*arguments, **options)


@contextmanager
def fake_device():
    with (
        mock.patch("torch.optim.adam._device_dtype_check_for_fused"),
        # Loading weights would warn, and do nothing, if it knew.
        mock.patch.object(OnDevice, "is_meta", False, create=True),
        mock.patch("mdsdi.util.transfer.QUEUEING_DEVICES", (DEVICE.type,)),
        FakeDevice() as device,
        _FromPython(device),
    ):
        yield device
