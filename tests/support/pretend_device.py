"""A torch device that is not the CPU, for machines that have none.

Its tensors hold CPU values, and follow CUDA's rules for what may be mixed with the CPU's. It goes
by the name `lazy`: torch needs no driver for that, and the stages give `meta` a meaning of its own.
"""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE = torch.device("lazy", 0)
OPERATIONS = Counter()  # how often each has run on it

_aten = torch.ops.aten
_COPIES = {_aten.copy_, _aten._to_copy, _aten._has_compatible_shallow_copy_type}
_INDEXING = {_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}


class MixedDevices(AssertionError):
    """Not a RuntimeError, which code that falls back to the CPU would catch."""


class OnDevice(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        made = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=DEVICE, **layout
        )
        made.held = held
        return made

    def __repr__(self):
        return f"OnDevice({self.held})"

    def __reduce_ex__(self, protocol):
        """What is saved comes back on the CPU, as the stages ask when they load it."""
        return self.held.__reduce_ex__(protocol)

    def tolist(self):
        return self.held.tolist()

    def numpy(self):
        raise MixedDevices("NumPy cannot read a tensor that is on the device")

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


def _is_ours(device):
    return device is not None and torch.device(device).type == DEVICE.type


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _mapped(change, value):
    if isinstance(value, list | tuple):
        return type(value)([_mapped(change, each) for each in value])
    return change(value) if isinstance(value, Tensor) else value


def _held(tensor):
    return tensor.held if isinstance(tensor, OnDevice) else tensor


def _check(operation, args, kwargs):
    """A CPU tensor may be a scalar, be copied, or index a tensor that is on the device."""
    if operation.overloadpacket in _COPIES:
        return
    indexes_device = operation.overloadpacket in _INDEXING and isinstance(args[0], OnDevice)
    for tensor in _tensors([args[2:] if indexes_device else args, *kwargs.values()]):
        is_written = operation._schema.is_mutable and tensor is kwargs.get("out", args[0])
        if not isinstance(tensor, OnDevice) and (tensor.dim() or is_written):
            raise MixedDevices(f"{operation} is given a {tensor.device} tensor of {tensor.shape}")


def _run(operation, args, kwargs):
    given = list(_tensors([args, *kwargs.values()]))
    reads_device = any(isinstance(tensor, OnDevice) for tensor in given)
    ends_on_device = _is_ours(kwargs["device"]) if kwargs.get("device") else reads_device
    if not reads_device and not ends_on_device:
        return operation(*args, **kwargs)
    _check(operation, args, kwargs)
    OPERATIONS[operation.overloadpacket.__name__] += 1
    options = {name: _mapped(_held, value) for name, value in kwargs.items()}
    if _is_ours(options.get("device")):
        options["device"] = torch.device("cpu")
    result = operation(*_mapped(_held, args), **options)
    written = {id(_held(tensor)): tensor for tensor in given if operation._schema.is_mutable}

    def wrap(values):
        if (target := written.get(id(values))) is None:
            return OnDevice(values) if ends_on_device else values
        if target.shape != values.shape:  # as after `squeeze_`
            with no_dispatch(), torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.Meta):
                target.as_strided_(values.shape, values.stride(), values.storage_offset())
        return target

    return _mapped(wrap, result)


class _Operations(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which would import it, and slow every operation

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


class _Calls(TorchFunctionMode):
    """Tensors that torch makes from Python's values before any operation can be intercepted."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and _is_ours(kwargs.get("device")):
            if not isinstance(args[0], Tensor):
                made = function(*args, **kwargs | {"device": "cpu"})
                return made.detach().to(DEVICE).requires_grad_(made.requires_grad)
        elif args and isinstance(args[0], OnDevice):
            if function is Tensor.new_tensor:
                return args[0].held.new_tensor(*args[1:], **kwargs).to(DEVICE)
            if function in (Tensor.__getitem__, Tensor.__setitem__):
                values = (torch.as_tensor(value, dtype=args[0].dtype) for value in args[2:])
                args = (args[0], _with_tensors(args[1]), *values)
        result = function(*args, **kwargs)
        generator = kwargs.get("generator")
        if generator and getattr(generator, "is_ours", False) != isinstance(result, OnDevice):
            raise MixedDevices(f"{function.__name__} is given another device's generator")
        return result


def _with_tensors(index):
    if isinstance(index, tuple):
        return tuple(map(_with_tensors, index))
    return torch.as_tensor(index) if hasattr(index, "__len__") else index


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.is_ours = _is_ours(device)


class _Autocast(torch.autocast):
    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu", *args, **kwargs)


@contextmanager
def pretend_device():
    """Yields its name, for a stage's `device`."""
    with (
        # Moving a module then keeps its tied weights tied, as it does with CUDA.
        mock.patch("torch.__future__._swap_module_params_on_conversion", True),
        mock.patch("torch.optim.adam._device_dtype_check_for_fused"),
        mock.patch("torch.utils.checkpoint._infer_device_type", return_value="cpu"),
        mock.patch("torch.Generator", _Generator),
        mock.patch("torch.autocast", _Autocast),
        _Operations(),
        _Calls(),
    ):
        yield str(DEVICE)
