"""GPUs that compute on the CPU but keep CUDA's rules. `install(n)` gives this process n of them, for good.

Refused: mixing devices, `.numpy()` on a GPU, any use after a fork, reading a non-blocking copy before its event,
rewriting page-locked memory that a copy still reads, crossing streams without `wait_event`, and NCCL on a host tensor
or a shared GPU. No CUDA kernel runs and NCCL is gloo, so this says nothing of speed, memory or rounding.
"""

import collections
import os
import types
from multiprocessing.reduction import ForkingPickler

import torch
import torch._dynamo  # it indexes the real functions on import
import torch.distributed as dist
from torch import Tensor

from simulated_gpu.streams import (
    Event,
    Stream,
    current_stream,
    default_stream,
    index_of,
    on_device,
    on_stream,
    state,
    touch,
)
from simulated_gpu.tensors import Mode, gpu_of, is_pinned, pin_memory, plain, put, tags, wait


def _register(address, size, flags):
    touch()
    if flags > 0xF:
        state.last_error = "CUDA error: invalid argument"
        return 1
    if any(at < address + size and address < at + n for at, n in state.locked.items()):
        return 712
    state.locked[address] = size
    return 0


def _unregister(address):
    return 0 if state.locked.pop(address, None) else 713


def _through_ipc(values, index):
    return put(torch.from_numpy(values), index)  # as in torch, this starts CUDA in the receiving process


def _reducer(tensor):
    if (index := gpu_of(tensor)) is None:
        return torch.multiprocessing.reductions.reduce_tensor(tensor)
    with plain():
        return _through_ipc, (tensor.detach().numpy(), index)


def _fake_nccl():
    groups, real = [], {name: getattr(dist, name) for name in ("init_process_group", "new_group", "all_reduce")}

    def init_process_group(backend=None, *args, device_id=None, **kwargs):
        real["init_process_group"]("gloo", *args, **kwargs)
        groups.extend([dist.group.WORLD] * (backend == "nccl"))

    def new_group(*args, backend=None, **kwargs):
        group = real["new_group"](*args, backend="gloo", **kwargs)
        if backend == "nccl" or (backend is None and dist.group.WORLD in groups):
            groups.append(group)
        return group

    def all_reduce(tensor, *args, group=None, **kwargs):
        if (group or dist.group.WORLD) in groups:
            if gpu_of(tensor) is None:
                raise RuntimeError("No backend type associated with device type cpu")
            with plain():
                dist.all_gather_object(used := [None] * dist.get_world_size(group), _uuid(gpu_of(tensor)), group)
            if len(set(used)) < len(used):
                raise dist.DistBackendError("NCCL error: Duplicate GPU detected")
        with plain():
            return real["all_reduce"](tensor, *args, group=group, **kwargs)

    dist.init_process_group, dist.new_group, dist.all_reduce = init_process_group, new_group, all_reduce
    dist.is_nccl_available, barrier = lambda: True, dist.barrier
    dist.get_backend = lambda group=None: "nccl" if (group or dist.group.WORLD) in groups else "gloo"
    dist.barrier = lambda group=None, async_op=False, device_ids=None: barrier(group, async_op)


def _uuid(device):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"GPU-{visible.split(',')[index_of(device)] if visible else index_of(device)}"


class _PlanCache:
    size = property(lambda _: len(state.plans))


def install(count):
    state.count, nothing = count, lambda *_, **__: None
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: count,
        is_initialized=lambda: state.pid == os.getpid(),
        init=touch,
        _lazy_init=nothing,
        current_device=touch,
        set_device=lambda at: setattr(state, "current", touch(at)),
        Stream=Stream,
        Event=Event,
        stream=on_stream,
        device=on_device,
        current_stream=current_stream,
        default_stream=default_stream,
        synchronize=lambda at=None: wait(index_of(at)),
        cudart=lambda: types.SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=_unregister),
        get_device_properties=lambda at=None: types.SimpleNamespace(uuid=_uuid(at), major=9),
        get_device_capability=lambda at=None: (9, 0),
        get_device_name=lambda at=None: "Fake",
        empty_cache=nothing,
        is_bf16_supported=lambda *_, **__: True,
        get_rng_state_all=list,
        set_rng_state_all=nothing,
        manual_seed_all=nothing,
        is_current_stream_capturing=lambda: False,
    )
    if hasattr(torch, "accelerator"):
        vars(torch.accelerator).update(
            is_available=lambda: True,
            current_accelerator=lambda **_: torch.device("cuda"),
            current_device_index=touch,
            set_device_index=nothing,
            current_stream=lambda *_: types.SimpleNamespace(is_capturing=lambda: False),
        )
    torch.backends.cuda.cufft_plan_cache = collections.defaultdict(_PlanCache)
    torch._C._cuda_hasPrimaryContext = lambda index: index in state.contexts
    torch._C._cuda_clearCublasWorkspaces = nothing
    Tensor.pin_memory, Tensor.is_pinned = pin_memory, is_pinned
    Tensor.record_stream = lambda tensor, stream: tags(tensor).update(recorded=True)
    for kind in (Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, _reducer)
    _fake_nccl()
    Mode().__enter__()
