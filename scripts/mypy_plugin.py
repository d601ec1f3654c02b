"""Makes mypy refuse one string where several are expected.

To mypy a `str` is a `Collection[str]`, so a query by ids would look up its letters and find nothing.
"""

from collections.abc import Callable
from functools import partial

from mypy.plugin import FunctionContext, MethodContext, Plugin
from mypy.types import CallableType, Instance, Type, UnionType, get_proper_type

SEVERAL = ("typing.Iterable", "typing.Collection", "typing.Sequence", "typing.Container")

Call = FunctionContext | MethodContext


class SeveralStrings(Plugin):
    def get_function_hook(self, fullname: str) -> Callable[[Call], Type] | None:
        symbol = self.lookup_fully_qualified(fullname) if fullname.startswith("paidup.") else None
        signature = get_proper_type(symbol.type) if symbol else None
        if not isinstance(signature, CallableType):
            return None
        parameters = zip(signature.arg_names, signature.arg_types, strict=True)
        names = {name for name, expected in parameters if name and _is_only_for_several(expected)}
        return partial(_check, names) if names else None

    get_method_hook = get_function_hook


def _check(names: set[str], call: Call) -> Type:
    for name, given in zip(call.callee_arg_names, call.arg_types, strict=True):
        if name in names and any(_may_be_a_string(it) for it in given):
            call.api.fail(f'"{name}" takes several strings, not one', call.context)
    return call.default_return_type


def _is_only_for_several(expected: Type) -> bool:
    return not _may_be_a_string(expected) and any(it.type.fullname in SEVERAL for it in _classes(expected))


def _may_be_a_string(given: Type) -> bool:
    return any(it.type.has_base("builtins.str") for it in _classes(given))


def _classes(annotation: Type) -> list[Instance]:
    proper = get_proper_type(annotation)
    if isinstance(proper, UnionType):
        return [it for item in proper.items for it in _classes(item)]
    return [proper] if isinstance(proper, Instance) else []


def plugin(_version: str) -> type[Plugin]:
    return SeveralStrings
