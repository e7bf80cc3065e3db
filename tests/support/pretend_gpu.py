"""A pretend GPU: tensors that say they are on cuda:0 or mps:0, compute on the host, and keep the device's rules.

To torch they are on "cpu:0", which differs from "cpu" and needs no driver. All that would wait for the device is
counted. These raise: mixing devices, a host generator, `.numpy()`, a copy to the host that does not wait; on mps also
float64, any other copy that does not wait, and adaptive pooling to sizes that do not divide. There is no compiler,
cuDNN or NCCL.
"""

import operator
import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch._dynamo  # it lists torch's functions as it is imported, and must not meet our stand-ins
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
INSIDE, HOST = torch.device("cpu:0"), torch.device("cpu")
COPIES = {aten._to_copy, aten.copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
ADAPTIVE_POOLING = {aten._adaptive_avg_pool2d, aten.adaptive_avg_pool2d, aten.adaptive_max_pool2d}
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda, is_cpu = torch.device("cuda:0"), True, False

    def __new__(cls, host):
        if cls.device.type == "mps" and host.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        layout = host.shape, host.stride(), host.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=INSIDE)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return DeviceRules().__torch_dispatch__(operation, types, arguments, options)

    def tolist(self):
        return self.cpu().tolist()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)


def on_device(value):
    return isinstance(value, DeviceTensor)


def is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "pretends_pinned")


class DeviceRules(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = dict(options or {})
        if operation.overloadpacket is aten.is_pinned:
            return is_pinned(arguments[0])
        if options.pop("pin_memory", False):
            pinned = operation(*arguments, **options)
            pinned.untyped_storage().pretends_pinned = True
            return pinned
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
        wrapper_of = {id(tensor.host): tensor for tensor in tensors if on_device(tensor)}
        ends_on_device = options["device"] == INSIDE if options.get("device") else bool(wrapper_of)
        if not wrapper_of and not ends_on_device:
            return operation(*arguments, **options)
        self.check(operation, arguments, options, [tensor for tensor in tensors if not on_device(tensor)])
        arguments, options = tree_map_only(DeviceTensor, lambda tensor: tensor.host, (arguments, options))
        result = operation(*arguments, **options | ({"device": HOST} if "device" in options else {}))
        given = {id(tensor) for tensor in tensors}

        def placed(host):
            if operation._schema.is_mutable and (id(host) in wrapper_of or id(host) in given):
                return wrapper_of.get(id(host), host)
            return DeviceTensor(host) if ends_on_device else host

        return tree_map_only(torch.Tensor, placed, result)

    def check(self, operation, arguments, options, on_host):
        kind, is_mps = operation.overloadpacket, DeviceTensor.device.type == "mps"
        if kind in COPIES:
            to_host = options.get("device") == HOST or (kind is aten.copy_ and not on_device(arguments[0]))
            waits = not (options.get("non_blocking") or arguments[2:] == (True,))
            if (on_host or to_host) and waits:
                self.wait("a blocking copy")
            elif to_host or (on_host and is_mps):
                raise RuntimeError("this copy could be read before it has landed")
            elif not all(map(is_pinned, on_host)):
                self.wait("a copy from pageable memory")
            return
        if is_mps and kind in ADAPTIVE_POOLING and any(map(operator.mod, arguments[0].shape[-2:], arguments[1])):
            raise RuntimeError("Adaptive pool MPS: input sizes must be divisible by output sizes")
        if kind in INDEXING and on_device(arguments[0]):
            indices = [index for index in arguments[1] if index is not None]
            if any(index.dtype == torch.bool or not on_device(index) for index in indices):
                self.wait("a mask or an index from the host")
            on_host = [tensor for tensor in on_host if not any(tensor is index for index in indices)]
        elif READS_VALUES & set(operation.tags):
            self.wait(kind.__name__)
        if kind in {aten.fill_, aten.masked_fill_, *INDEXING} or torch.Tag.pointwise in operation.tags:
            written = arguments[0] if operation._schema.is_mutable else None
            on_host = [tensor for tensor in on_host if tensor.ndim or tensor is written]  # a scalar may stay there
        if on_host and not options.get("device"):
            raise RuntimeError(f"{operation}: expected all tensors to be on the same device")
        if options.get("generator") is not None:
            raise RuntimeError(f"{operation}: expected a generator on the device")

    def wait(self, reason):
        places = (f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_stack(None))
        self.waits[next((place for place in places if "tcpl_plugin" in place), None), reason] += 1


class DeviceNames(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        def inside(value):
            names = DeviceTensor.device.type, str(DeviceTensor.device)
            return INSIDE if isinstance(value, str | torch.device) and str(value) in names else value

        if function is torch.device:
            return function(*arguments, **options or {})
        options = {name: inside(value) for name, value in (options or {}).items()}
        if function in (torch.tensor, torch.as_tensor) and options.get("device") == INSIDE:  # these skip dispatch
            return function(*arguments, **options | {"device": HOST}).to(INSIDE)
        if function is torch.Tensor.new_tensor and on_device(arguments[0]):
            return function(arguments[0].host, *arguments[1:], **options).to(INSIDE)
        return function(*map(inside, arguments), **options)


@contextmanager
def pretend_gpu(kind="cuda", free_bytes=2**34):
    """Yields a Counter of the places that waited for the device."""
    answers = {"is_available": kind == "cuda", "get_device_capability": (9, 0), "current_device": 0}
    answers |= dict.fromkeys(["_lazy_init", "set_device", "synchronize", "manual_seed_all"])
    answers["is_current_stream_capturing"] = False
    answers["mem_get_info"] = free_bytes, free_bytes
    start_autocast = torch.autocast.__init__

    def autocast_on_the_host(self, device_type, *others, **named):
        start_autocast(self, "cpu", *others, **named)

    patches = [patch.object(torch.cuda, name, lambda *_, a=answer, **__: a) for name, answer in answers.items()]
    patches += [
        patch.multiple(DeviceTensor, device=torch.device(kind, 0), is_cuda=kind == "cuda"),
        patch.object(torch.cuda, "default_generators", (torch.default_generator,)),
        patch.object(torch.mps, "manual_seed", torch.default_generator.manual_seed),
        patch.multiple(torch.mps, recommended_max_memory=lambda: free_bytes, driver_allocated_memory=lambda: 0),
        patch.object(torch.autocast, "__init__", autocast_on_the_host),
        patch.object(torch.accelerator, "is_available", lambda: False),
        patch.object(torch.__future__, "_swap_module_params_on_conversion", True),  # `.data` cannot take a subclass
    ]
    with ExitStack() as stack:
        for context in [*patches, DeviceNames()]:
            stack.enter_context(context)
        yield stack.enter_context(DeviceRules()).waits
