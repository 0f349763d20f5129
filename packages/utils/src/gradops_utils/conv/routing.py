"""Which engine computes each result of a convolution, in every package.

The defaults are in `cpu_routes.py` and `cuda_routes.py`. Tuned routes may choose among the others
that are right for the problem.
"""

from collections.abc import Sequence
from functools import partial
from typing import cast, get_args

from .. import routes
from ..extension import Extension
from ..routes import Decision, Route
from . import cpu_routes, cuda_routes
from .cpu_routes import Algorithm
from .engines import check_engine
from .problem import Problem, Result


class Router:
    """Chooses engines for one package, whose library has the native engine."""

    def __init__(self, extension: Extension) -> None:
        self._extension = extension
        self._algorithm = extension.define_query(
            "_algorithm(int[] input, int[] weight, int[] stride, int[] padding, int[] dilation, "
            "int groups, ScalarType dtype, bool channels_last, bool scaled, bool transposed) -> int"
        )["cpu"]

    def choose(self, result: Result, problem: Problem, engine: str) -> str:
        """The engine of one result: "native", "aten", or per sample "patches" or "gram"."""
        check_engine(engine, problem.device)
        if engine != "auto" or self._extension.backend(problem.device) is None:
            return "native" if engine == "native" else "aten"
        describe = partial(self._decision, result, problem)
        return routes.choose(self._default(result, problem), describe)

    def choose_fused(self, results: Sequence[Result], problem: Problem, engine: str) -> str:
        """The engine of one pass of a layer with an epilogue.

        "native" does it all. "staged" is ATen's convolution and our epilogue, "padded" the same on
        channels padded for tensor cores, and "aten" has no kernel of ours. "cudnn" is cuDNN's own
        fused forward pass.
        """
        check_engine(engine, problem.device)
        backend = self._extension.backend(problem.device)
        if engine == "torch" or (engine == "auto" and backend is None):
            return "aten"
        if engine == "native":
            return "padded" if backend == "cuda" else "native"
        describe = partial(self._fused_decision, results, problem)
        return routes.choose(self.fused_default(results, problem), describe)

    def _default(self, result: Result, problem: Problem) -> Route:
        if self._is_cuda(problem):
            return cuda_routes.route(result, problem)
        return cpu_routes.route(result, problem, self.algorithm)

    def fused_default(self, results: Sequence[Result], problem: Problem) -> Route:
        if self._is_cuda(problem):
            return cuda_routes.fused_route(results, problem)
        return cpu_routes.fused_route(results, problem, self.algorithm)

    def is_on_aten_at_any_size(self, problem: Problem, engine: str) -> bool:
        """Whether a layer of symbolic sizes can be routed without knowing them."""
        if problem.device.type == "cpu":  # oneDNN's faults depend on the sizes.
            return False
        if engine != "auto" or not self._is_cuda(problem):
            return engine != "native"
        is_tunable = routes.digest is not None and cuda_routes.suits_native(problem)
        return not is_tunable and cuda_routes.why_not_native(problem) is not None

    def algorithm(self, result: Result, problem: Problem) -> Algorithm:
        """How the native CPU engine would compute the output, or else the input's gradient."""
        *steps, _ = problem.geometry
        flags = problem.channels_last, "scale" in problem.epilogue, result != "output"
        index = self._algorithm(problem.input, problem.weight, *steps, problem.dtype, *flags)
        return cast(Algorithm, get_args(Algorithm)[index])

    def _is_cuda(self, problem: Problem) -> bool:
        return self._extension.backend(problem.device) == "cuda"

    def _decision(self, result: Result, problem: Problem, default: Route) -> Decision:
        table = cuda_routes if self._is_cuda(problem) else cpu_routes
        engines = table.engines(result, problem)
        return self._extension.decision(problem.device, str(problem), result, default, *engines)

    def _fused_decision(
        self, results: Sequence[Result], problem: Problem, default: Route
    ) -> Decision:
        table = cuda_routes if self._is_cuda(problem) else cpu_routes
        name = results[0] if len(results) == 1 else "gradients"
        engines = table.fused_engines(problem)
        if table is cuda_routes and name == "output" and cuda_routes.suits_fused_cudnn(problem):
            engines = [*engines, "cudnn"]
        return self._extension.decision(problem.device, str(problem), name, default, *engines)
