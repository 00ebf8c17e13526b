"""A second device, "sim", that computes with the CPU's kernels and keeps its tensors apart as CUDA does.

Its tensors are plain ones whose storage points at the CPU's memory. An operator on them is run on CPU tensors of the
same memory. Like CUDA, it refuses operands on two devices and `numpy()`, draws from a generator of its own, has its own
autocast, and runs backward in another thread. It shows nothing of speed, memory, or the rounding of a GPU's kernels.
"""

import contextlib
import functools
import threading
from numbers import Number
from types import SimpleNamespace

import torch
from torch.utils import backend_registration

NAME = "sim"
MEMORY = 2**33
_CPU = torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_GENERATOR = torch.Generator()
_DRAWING = threading.Lock()
_CLONE_STORAGE = torch.UntypedStorage.clone

# These take positions from the CPU as their second argument, whatever the device of the first.
_INDEXING = ("index", "index_put_", "_index_put_impl_")
# The operators of CUDA's autocast that models such as ours use.
_IN_16_BITS = "addmm baddbmm bmm einsum linear matmul mm mv scaled_dot_product_attention"
_IN_32_BITS = (
    "binary_cross_entropy_with_logits cumsum exp expm1 kl_div layer_norm log log1p log_softmax.int logsumexp "
    "nll_loss pow.Tensor_Scalar reciprocal rsqrt softmax.int softplus sum sum.dim_IntList"
)


@functools.cache
def install():
    """Make it this process's accelerator, for good. This must come before the first backward pass."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _DeviceModule())
    library = torch.library.Library("aten", "IMPL")
    for name in _backend_operators():
        library.impl(name, _kernel(_operator(name)), "PrivateUse1")
    library.impl("_copy_from", _copy, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # so `Module.to` keeps tied weights tied, as it does for CUDA
        library.impl("_has_compatible_shallow_copy_type", lambda old, new: not (old.is_meta or new.is_meta), key)
    for name in _IN_16_BITS.split():
        library.impl(name, functools.partial(_in_16_bits, _operator(name)), "AutocastPrivateUse1")
    for name in _IN_32_BITS.split():
        library.impl(name, functools.partial(_cast, torch.float32, _operator(name)), "AutocastPrivateUse1")
    torch.UntypedStorage.clone = _clone_storage
    others = torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return library, others  # a library's kernels last as long as it does


class _DeviceModule:
    """`torch.sim`. Like `torch.mps` it has no `_initialized`, so `torch.utils.checkpoint` ignores its generator."""

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def device(self, device):
        return contextlib.nullcontext()

    def synchronize(self, device=None):
        """Every operator has finished when it returns."""

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def manual_seed_all(self, seed):
        _GENERATOR.manual_seed(seed)

    def get_rng_state(self, device=None):
        return _GENERATOR.get_state()

    def set_rng_state(self, state, device=None):
        _GENERATOR.set_state(state)

    def get_device_properties(self, device=None):
        return SimpleNamespace(name="A simulated device", total_memory=MEMORY)

    def mem_get_info(self, device=None):
        return MEMORY, MEMORY

    def memory_allocated(self, device=None):
        return 0

    memory_reserved = memory_allocated


def _backend_operators():
    """Those that each device has a kernel of its own for. torch composes the others of these."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and has_kernel(name, "CPU") and not has_kernel(name, "CompositeImplicitAutograd"):
            yield name.removeprefix("aten::")


def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _kernel(operator):
    if operator.is_view or operator.overloadpacket is torch.ops.aten.set_:
        return functools.partial(operator.redispatch, _CPU_KERNEL)  # these never touch the memory
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return functools.partial(_draw, operator)
    return functools.partial(_compute, operator)


def _compute(operator, *args, **kwargs):
    call = _Call(operator)
    indexes = operator.overloadpacket.__name__ in _INDEXING
    args = [call.stand_in(value, may_be_on_cpu=indexes and place == 1) for place, value in enumerate(args)]
    kwargs = {name: call.stand_in(value) for name, value in kwargs.items()}
    if any(isinstance(args[place], Number) for place in _tensor_places(operator) if place < len(args)):
        operator = operator.overloadpacket  # a number that torch had wrapped as a tensor arrives bare
    with torch._C._DisableAutocast():  # the CPU's must not reach the stand-ins
        return call.result(operator(*args, **kwargs))


class _Call:
    """Takes an operator's arguments to the CPU, and brings its results back."""

    def __init__(self, operator):
        self._operator = operator
        self._operands = {}  # the device's tensors, by the id of the CPU tensor that stands for each

    def stand_in(self, value, may_be_on_cpu=False):
        if isinstance(value, list | tuple):
            return [self.stand_in(item, may_be_on_cpu) for item in value]
        if isinstance(value, torch.device):
            return _CPU
        if not isinstance(value, torch.Tensor):
            return value
        if not value.is_cpu:
            alias = _on_cpu(value)
            self._operands[id(alias)] = value
            return alias
        if value.ndim and not may_be_on_cpu:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {self._operator} got sim and cpu")
        return value

    def result(self, value):
        if isinstance(value, list | tuple):
            return type(value)(map(self.result, value))
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in self._operands:  # written in place, and perhaps resized
            return _follow(self._operands[id(value)], value)
        return _point(torch._C._acc.create_empty_tensor((0,), value.dtype), value)


@functools.cache
def _tensor_places(operator):
    return [place for place, own in enumerate(operator._schema.arguments) if isinstance(own.type, torch.TensorType)]


def _draw(operator, *args, **kwargs):
    """Compute with the device's generator in the place of the CPU's."""
    with _DRAWING:
        of_cpu = torch.get_rng_state()
        torch.set_rng_state(_GENERATOR.get_state())
        try:
            return _compute(operator, *args, **kwargs)
        finally:
            _GENERATOR.set_state(torch.get_rng_state())
            torch.set_rng_state(of_cpu)


def _copy(source, target, non_blocking=False):
    _on_cpu(target).copy_(_on_cpu(source))
    return target


def _clone_storage(storage):
    """`copy.deepcopy` allocates without an operator, which only a device that is written in C++ can do."""
    if storage.device.type != NAME:
        return _CLONE_STORAGE(storage)
    return _on_device(_CLONE_STORAGE(storage.owner))


def _on_device(owner):
    """A storage of the device, with the memory of a CPU's storage."""
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), torch.device(NAME, 0), owner.nbytes())
    storage.owner = owner
    return storage


def _on_cpu(tensor):
    """A CPU tensor of the same memory."""
    if not isinstance(tensor, torch.Tensor) or tensor.is_cpu:
        return tensor
    alias = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    return alias.set_(tensor.untyped_storage().owner, tensor.storage_offset(), tensor.shape, tensor.stride())


def _point(tensor, source):
    """Point a tensor of the device at the memory of a CPU tensor."""
    storage = _on_device(source.untyped_storage())
    layout = source.storage_offset(), source.shape, source.stride()
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *layout)


def _follow(tensor, alias):
    unchanged = tensor.shape == alias.shape and tensor.data_ptr() == alias.data_ptr()
    return tensor if unchanged else _point(tensor, alias)


def _in_16_bits(operator, *args, **kwargs):
    return _cast(torch.get_autocast_dtype(NAME), operator, *args, **kwargs)


def _cast(precision, operator, /, *args, **kwargs):
    def cast(value):
        if isinstance(value, list):
            return [cast(item) for item in value]
        if isinstance(value, torch.Tensor) and value.is_floating_point() and not value.is_cpu:
            return value if value.dtype == torch.float64 else value.to(precision)
        return value

    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return operator(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})
