from torch.utils._python_dispatch import TorchDispatchMode


class Recorder(TorchDispatchMode):
    """Collects (op, args, outputs) for each call that reaches a package's kernels."""

    def __init__(self, package):
        super().__init__()
        self.package = package
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.namespace == self.package:
            self.calls.append((op, args, result if isinstance(result, tuple) else (result,)))
        return result
