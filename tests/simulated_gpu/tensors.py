"""A tensor is on a GPU if its storage carries a tag, so views, parameters and `Module.to` need no subclass."""

import contextlib
import zlib

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten

from simulated_gpu.streams import Violation, current_stream, default_stream, index_of, state, touch

plain = torch._C.DisableTorchFunction


def tags(tensor):
    with plain():
        return vars(tensor.untyped_storage()) if tensor.layout == torch.strided else {}


def gpu_of(tensor):
    return tags(tensor).get("gpu")


def put(tensor, index):
    tags(tensor).setdefault("made", current_stream(index).issue())
    tags(tensor)["gpu"] = index
    return tensor


def use(tensor):
    own = tags(tensor)
    if (index := own.get("gpu")) is not None:
        (made_on, number), stream = own["made"], current_stream(index)
        if made_on is not stream and max(made_on.done, stream.after.get(made_on, 0)) < number:
            raise Violation("a tensor is used on another stream without wait_event")
        if made_on not in (stream, default_stream(index)) and made_on.done < number and not own.get("recorded"):
            raise Violation("a tensor is used on another stream without record_stream")
    elif (arrival := own.get("arrives")) and arrival[0].done < arrival[1]:
        raise Violation("a non_blocking copy to the host is read before the device has finished it")
    return index


def wait(index):
    current_stream(index).synchronize()


def is_pinned(tensor, *_):
    with plain():
        start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.numel() * tensor.element_size()
    return bool(tags(tensor).get("pinned")) or any(at <= start and end <= at + n for at, n in state.locked.items())


def pin_memory(tensor, *_):
    if gpu_of(tensor) is not None:
        raise RuntimeError("cannot pin 'torch.cuda.FloatTensor' only dense CPU tensors can be pinned")
    touch()
    with plain():
        tags(pinned := tensor.clone())["pinned"] = True
    return pinned


def move(tensor, device, dtype=None, non_blocking=False, copy=False):
    source = use(tensor)
    target = source if device is None else touch(device) if torch.device(device).type == "cuda" else None
    if device is not None and torch.device(device).type == "meta":
        return tensor.to(device, dtype)
    result = tensor.to(dtype=dtype or tensor.dtype, copy=copy or source != target)
    if target is not None:
        put(result, target)
    if source is None and target is not None:
        if non_blocking and is_pinned(tensor):
            stream, number = tags(result)["made"]
            view = tensor.detach().reshape(-1).view(torch.uint8).numpy()
            stream.reading.append((number, view, zlib.crc32(view.data)))
        elif not non_blocking:
            wait(target)
    elif source is not None and target is None:
        if non_blocking:
            tags(result).update(pinned=True, arrives=current_stream(source).issue())
        else:
            wait(source)
    return result


_WAITS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "equal", "allclose", "unique"}
_METADATA = {"__len__", "size", "dim", "numel", "element_size", "is_floating_point", "stride", "data_ptr", "device",
             "_parse_to", "_has_compatible_shallow_copy_type", "untyped_storage", "_typed_storage", "__set__",
             "__hash__", "is_contiguous", "is_complex", "requires_grad_", "storage_offset"}  # fmt: skip


class Mode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            field, index = getattr(func.__self__, "__name__", ""), gpu_of(args[0])
            if index is not None and field in ("device", "is_cuda", "is_cpu"):
                return {"device": torch.device("cuda", index), "is_cuda": True, "is_cpu": False}[field]
            result = func(*args)
            return put(result, index) if field == "grad" and result is not None and index is not None else result
        if name in _METADATA:
            return func(*args, **kwargs)
        if name == "to":
            copy, other = kwargs.pop("copy", False), args[1] if args[1:] and isinstance(args[1], Tensor) else None
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args[1:], **kwargs)
            device = device if other is None or gpu_of(other) is None else torch.device("cuda", gpu_of(other))
            return move(args[0], device, dtype, non_blocking, copy)
        if name in ("cpu", "cuda"):
            return move(args[0], "cpu" if name == "cpu" else torch.device("cuda", index_of((*args, None)[1])))
        tensors = [one for one in tree_flatten((args, kwargs))[0] if isinstance(one, Tensor)]
        places = [use(one) for one in tensors]
        gpus = {place for place in places if place is not None}
        if gpus and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy it first.")
        target, pinned = next(iter(gpus), None), kwargs.pop("pin_memory", False)
        if (asked := kwargs.get("device")) is not None:
            on_gpu = isinstance(asked, int) or torch.device(asked).type == "cuda"
            if name in ("as_tensor", "tensor") and isinstance(args[0], Tensor):
                return move(args[0], asked, kwargs.get("dtype"), copy=name == "tensor")
            target, kwargs["device"] = (touch(asked), "cpu") if on_gpu else (None, asked)
        elif name in ("__getitem__", "__setitem__", "copy_"):  # host indices and copies are allowed, but wait
            target = places[0]
            if name == "__getitem__" and target is None and gpus:
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
            if gpus and (len(set(places)) > 1 or any(one.dtype == torch.bool for one in tensors[1:])):
                wait(next(iter(gpus)))
        elif name == "ctc_loss":  # takes its targets and lengths from either side
            target = places[0]
        elif len(gpus) > 1 or (gpus and any(at is None and one.ndim for one, at in zip(tensors, places, strict=True))):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found at least two devices, cuda:{target} and cpu!"
            )
        if gpus and (
            name in _WAITS
            or (name == "repeat_interleave" and len(tensors) > 1 and "output_size" not in kwargs)
            or (name == "segment_reduce" and not kwargs.get("unsafe"))
        ):
            wait(target)
        if gpus and name in ("fft_rfft", "stft"):
            state.plans.add((args[0].shape, *args[1:2]))
        if target is not None and state.last_error:  # torch asks for CUDA's last error after each kernel
            error, state.last_error = state.last_error, None
            raise RuntimeError(error)
        casts = target is not None and torch.is_autocast_enabled("cuda")
        with torch.autocast("cpu", torch.get_autocast_dtype("cuda")) if casts else contextlib.nullcontext():
            result = func(*args, **kwargs)
        if target is not None or pinned:
            inputs = {id(tags(one)) for one in tensors}
            for one in tree_flatten(result)[0]:
                if isinstance(one, Tensor) and id(tags(one)) not in inputs:
                    put(one, target) if target is not None else tags(one).update(pinned=touch() is not None)
        return result
