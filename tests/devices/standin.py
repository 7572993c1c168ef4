"""A stand-in accelerator, "standin:0", that computes on the CPU but keeps CUDA's rules. Needs torch 2.13.

Its tensors are plain torch.Tensors on a real PrivateUse1 device whose storage points at CPU memory, so MetaTensor,
as_subclass, views and autograd work unchanged. Importing this registers the device for the life of the process.

    from tests.devices import standin
    with standin.counting() as seen:
        transform({"image": image.to(standin.DEVICE)})
    seen.launches, seen.reads, seen.uploads, seen.sites

It raises on mixed devices, .numpy(), CPU generators, integer matrix products, use in a forked child, and on CUDA's
nondeterministic kernels under torch.use_deterministic_algorithms(True). It rounds as TF32 does: convolutions by
default, matrix products after torch.set_float32_matmul_precision("high"). `rules.float64 = False` imitates MPS.
A "launch" is one backend operator, so it is a lower bound on CUDA's kernels. Reads and uploads both block the host.
It has no autocast, streams, cuDNN, collectives or second index, and `is_cuda` is False.
"""

import os
import sys
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils import backend_registration

NAME = "standin"
backend_registration._setup_privateuseone_for_python_backend(NAME)
DEVICE, _CPU = torch.device(NAME, 0), torch.device("cpu")
rules = SimpleNamespace(float64=True, site="monai_deformaug")

aten, _library = torch.ops.aten, torch.library.Library("aten", "IMPL")
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_counters, _first_user = [], []

_METADATA = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"}
_FREE = {"empty", "empty_strided"}
_READS = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "equal",
    "_unique",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "bincount",
    "repeat_interleave",
    "_linalg_svd",
    "_linalg_eigh",
    "linalg_eig",
    "nanmedian",
}
_INDEXING = {"index", "_index_put_impl_"}
_TAKE_CPU_SCALARS = _INDEXING | {"fill_", "masked_fill_", "floor_divide", "_fused_adam_", "_fused_adamw_"}
_PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}
_CONVOLUTIONS = {"convolution": (0, 1), "convolution_backward": (0, 1, 2)}
_NONDETERMINISTIC = {
    "grid_sampler_2d_backward",
    "grid_sampler_3d_backward",
    "avg_pool3d_backward",
    "histc",
    "_adaptive_avg_pool2d_backward",
    "_adaptive_avg_pool3d_backward",
    "upsample_trilinear3d_backward",
    "nll_loss2d_forward",
    "upsample_bicubic2d_backward",
    "reflection_pad3d_backward",
    "median.dim",
    "nanmedian.dim",
}


@contextmanager
def counting():
    seen = SimpleNamespace(launches=0, reads=0, uploads=0, bytes=0, sites=Counter(), operators=Counter())
    _counters.append(seen)
    try:
        yield seen
    finally:
        _counters.pop()


def _count(kind, name="", nbytes=0):
    if not _counters:
        return
    frame = sys._getframe()
    while frame and rules.site not in frame.f_code.co_filename:
        frame = frame.f_back
    site = f"{frame.f_code.co_filename.split(rules.site + '/')[-1]}:{frame.f_lineno}" if frame else "elsewhere"
    for seen in _counters:
        setattr(seen, kind, getattr(seen, kind) + 1)
        seen.sites[kind, site] += 1
        seen.operators[name] += 1
        seen.bytes += nbytes


def _touched(tensors):
    """Bytes that a kernel reads or writes, counting broadcast axes once."""
    return sum(min(t.numel() * t.element_size(), t.untyped_storage().nbytes()) for t in tensors)


def _pointing_at(owner):
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), DEVICE, owner.nbytes())
    storage.owner = owner
    return storage


def _host(tensor):
    host = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    if tensor.numel() == 0:
        return host.new_empty(tensor.shape)
    storage = tensor.untyped_storage()
    if not hasattr(storage, "owner"):  # pickling wraps the bare pointer in a new storage
        storage.owner = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    host.set_(storage.owner, tensor.storage_offset(), tensor.shape, tensor.stride())
    return host.conj() if tensor.is_conj() else host


def _adopt(host, target=None):
    if host.dtype == torch.float64 and not rules.float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype (stand-in)")
    target = torch._C._acc.create_empty_tensor((0,), host.dtype) if target is None else target
    layout = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_ON_CPU, target, _pointing_at(host.untyped_storage()), *layout)
    return target


def _require_no_fork():
    _first_user[:] = _first_user or [os.getpid()]
    if _first_user != [os.getpid()]:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess (stand-in)")


def _tf32(values):
    if not isinstance(values, torch.Tensor) or values.dtype != torch.float32:
        return values
    return ((values.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


def _walk(value, change):
    return type(value)([_walk(part, change) for part in value]) if type(value) in (list, tuple) else change(value)


def _kernel(operator, name, overload):
    schema, scalars_allowed = operator._schema, torch.Tag.pointwise in operator.tags or name in _TAKE_CPU_SCALARS
    written = [(n, a.name) for n, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write]

    def run(*args, **kwargs):
        _require_no_fork()
        pairs, strangers = [], []

        def unwrap(value):
            if isinstance(value, torch.Generator):
                raise RuntimeError(f"{name}: expected a '{NAME}' device type for generator but found 'cpu'")
            if isinstance(value, torch.device):
                return _CPU
            if isinstance(value, torch.Tensor) and value.device.type == NAME:
                pairs.append((value, _host(value)))
                return pairs[-1][1]
            strangers.extend([value] if isinstance(value, torch.Tensor) else [])
            return value

        host_args, host_kwargs = list(_walk(args, unwrap)), {key: _walk(v, unwrap) for key, v in kwargs.items()}
        outputs = []
        for number, key in written:
            _walk(args[number] if number < len(args) else kwargs.get(key), outputs.append)
        if name in _INDEXING and not args[0].is_cpu:
            for index in (index for index in args[1] if index is not None):
                if index.is_cpu:
                    strangers = [other for other in strangers if other is not index]
                    _count("uploads", name)
                elif index.dtype == torch.bool:
                    _count("reads", name)
        if any(t is not None and t.is_cpu for t in outputs) or any(t.ndim or not scalars_allowed for t in strangers):
            raise RuntimeError(f"{operator}: expected all tensors to be on the same device, but found {DEVICE} and cpu")
        if name in _INDEXING and args[0].is_cpu:
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        if name in _PRODUCTS and not (args[0].is_floating_point() or args[0].is_complex()):
            raise RuntimeError(f'"{name}_cuda" not implemented for {args[0].dtype}')
        if {name, f"{name}.{overload}"} & _NONDETERMINISTIC and torch.get_deterministic_debug_mode() == 2:
            raise RuntimeError(f"{name}_cuda does not have a deterministic implementation (stand-in)")
        rounded = _CONVOLUTIONS.get(name, ()) if torch.backends.cudnn.allow_tf32 else ()
        for number in rounded or (_PRODUCTS.get(name, ()) if torch.backends.cuda.matmul.allow_tf32 else ()):
            host_args[number] = _tf32(host_args[number])
        result, made = operator(*host_args, **host_kwargs), []
        for tensor, host in pairs:
            if any(tensor is output for output in outputs) and tensor.shape != host.shape:
                _adopt(host, tensor)

        def wrap(value):
            if not isinstance(value, torch.Tensor):
                return value
            made.append(value)
            return next((t for t, host in pairs if host is value and written), None) if written else _adopt(value)

        result = _walk(result, wrap)
        if name in _READS:
            _count("reads", name)
        if name not in _FREE and name not in ("_local_scalar_dense", "resize_"):
            _count("launches", name, _touched([host for _, host in pairs] + made) if _counters else 0)
        return result

    return run


def _copy(target, source, non_blocking=False):
    _require_no_fork()
    source = source if isinstance(source, torch.Tensor) else torch.tensor(source, dtype=target.dtype)
    hosts = [t if t.is_cpu else _host(t) for t in (target, source)]
    hosts[0].copy_(hosts[1])
    kind = "reads" if target.is_cpu else "uploads" if source.is_cpu and not non_blocking else "launches"
    _count(kind, "copy_", _touched(hosts) if _counters and kind == "launches" else 0)
    return target


def _set(tensor, storage, *layout):
    layout = layout or (0, [storage.nbytes() // tensor.element_size()], [1])
    return aten.set_.source_Storage_storage_offset.redispatch(_ON_CPU, tensor, storage, *layout)


def _register():
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, full = qualified.partition("::")
        name, _, overload = full.partition(".")
        if space != "aten" or not (has(qualified, "CPU") or (name in _CONVOLUTIONS and not overload)):
            continue
        operator = getattr(getattr(aten, name), overload or "default")
        if name == "set_" and "Storage" in overload:
            kernel = _set
        elif name in _METADATA or name == "set_":
            kernel = lambda *a, operator=operator, **k: operator.redispatch(_ON_CPU, *a, **k)  # noqa: E731
        else:
            kernel = _kernel(operator, name, overload)
        _library.impl(full, kernel, "PrivateUse1")
    _library.impl("copy_", _copy, "PrivateUse1")
    _library.impl("_copy_from", lambda source, target, non_blocking=False: _copy(target, source), "PrivateUse1")
    # The device has no allocator, which deepcopy and torch.load would call.
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda self: (
        _pointing_at(clone(self.owner)) if self.device.type == NAME else clone(self)
    )
    torch.serialization.register_package(
        19, lambda _: None, lambda storage, where: _pointing_at(storage) if where.startswith(NAME) else None
    )


_register()
