"""Has `isinstance` ask a metaclass about a module under Dynamo, as it does in eager mode.

Dynamo asks only where the class stands alone, and otherwise goes by the module's type.
"""

from functools import wraps
from typing import Any, get_args

from .imports import after_import


def let_dynamo_ask(metaclass: type, attribute: str) -> None:
    """The answer is guarded on whether the module has `attribute`."""

    def names_one(kinds: object) -> bool:
        members = kinds if isinstance(kinds, tuple) else get_args(kinds)
        return isinstance(kinds, metaclass) or any(map(names_one, members))

    def patch(builtin: Any) -> None:
        stock, variables = builtin.BuiltinVariable.call_isinstance, builtin.variables

        @wraps(stock)
        def call_isinstance(self: object, tx: Any, arg: Any, kinds: Any) -> object:
            modules = variables.NNModuleVariable, variables.UnspecializedNNModuleVariable
            if not (isinstance(arg, modules) and names_one(kinds.as_python_constant())):
                return stock(self, tx, arg, kinds)
            build = builtin.VariableTracker.build
            build(tx, hasattr).call_function(tx, [arg, build(tx, attribute)], {})  # For its guard.
            return build(tx, isinstance(arg.value, kinds.as_python_constant()))

        builtin.BuiltinVariable.call_isinstance = call_isinstance
        builtin.BuiltinVariable.call_function_handler_cache.clear()

    after_import("torch._dynamo.variables.builtin", patch)
