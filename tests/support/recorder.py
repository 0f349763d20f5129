import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Recorder(TorchDispatchMode):
    """Collects (op, args, outputs) for each call of an op in the namespace `package`.

    With `kernels`, it looks inside the ops that are written in Python, and collects what they call.
    """

    def __init__(self, package, *, kernels=False):
        super().__init__()
        self.package, self.kernels = package, kernels
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if self.kernels and op.namespace != "aten" and not has_compiled_kernel(op, args):
            with self:
                return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args)
        result = op(*args, **(kwargs or {}))
        if op.namespace == self.package:
            outputs = result if isinstance(result, (tuple, list)) else (result,)
            self.calls.append((op, args, outputs))
        return result


def has_compiled_kernel(op, args):
    on_gpu = any(torch.is_tensor(arg) and arg.is_cuda for arg in args)
    return op.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, "CUDA" if on_gpu else "CPU"))
