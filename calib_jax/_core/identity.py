"""When two settings are the same, in any process and any release. Stored work is reused only if they are."""

import dataclasses
import functools
import hashlib
import re
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from calib_jax._core.frozen import fields_of

_PLAIN = (type(None), bool, int, float, str, bytes, np.generic, np.dtype, type)


def digest(tree: Any) -> str:
    checksum = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        checksum.update(np.ascontiguousarray(leaf).tobytes())
    return checksum.hexdigest()[:16]


def describe(value: Any) -> str:
    """A repr that is the same in every process. It does not tell functions apart: `hidden_digest` does."""
    return " ".join(re.sub(r" at 0x[0-9a-f]+", "", repr(value)).split())


def is_at_default(owner: Any, field: dataclasses.Field) -> bool:
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    value = getattr(owner, field.name)
    # The descriptions first: a value that leads back to its owner has no digest that ends, and is no default.
    return describe(value) == describe(default) and hidden_digest(value) == hidden_digest(default)


def is_as_before(owner: Any, field: dataclasses.Field) -> bool:
    """Whether a field asks for what was done before it was added."""
    if "formerly" in field.metadata:
        return getattr(owner, field.name) == field.metadata["formerly"]
    return is_at_default(owner, field)


def matches(stored: str, value: Any) -> bool:
    """Whether `stored` describes `value`, apart from fields that have been added since and are at their default."""

    def as_then(value: Any) -> str:
        if isinstance(value, tuple):
            return f"({', '.join(map(as_then, value))}{',' * (len(value) == 1)})"
        if not _is_record(value):
            return describe(value)
        fields = [
            f"{field.name}={as_then(getattr(value, field.name))}"
            for field in dataclasses.fields(value)
            if field.repr
            and (
                field.name in _names_within(stored, type(value))
                or not (is_at_default(value, field) or is_as_before(value, field))
            )
        ]
        return f"{type(value).__qualname__}({', '.join(fields)})"

    if type(value) in (int, float) and value % 1 == 0:  # 1 is 1.0
        return stored in (repr(int(value)), repr(float(value)))
    return stored in (describe(value), as_then(value))


def _names_within(description: str, cls: type) -> list[str]:
    """The keywords of the first `cls(...)` in a description."""
    _, _, inside = description.partition(f"{cls.__qualname__}(")
    innermost_brackets = re.compile(r"\([^()]*\)")
    while innermost_brackets.search(inside):
        inside = innermost_brackets.sub("", inside)
    return re.findall(r"(\w+)=", inside.partition(")")[0])


def hidden_digest(value: Any) -> str | None:
    """A hash of what a description leaves out: functions with all that they read, arrays, and other objects."""
    hidden = [token for part in _opaque_parts(value) for token in _tokens(part, {})]
    return hashlib.sha256(repr(hidden).encode()).hexdigest()[:16] if hidden else None


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _opaque_parts(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _opaque_parts(item)
    elif _is_record(value):
        yield from _opaque_parts(fields_of(value))
    elif not isinstance(value, _PLAIN):
        yield value


def _is_installed(module_name: str | None) -> bool:
    """Whether a module is a library's, whose names say enough, and whose code changes with every upgrade."""
    path = getattr(sys.modules.get(module_name or ""), "__file__", None) or ""
    in_library = path.startswith(tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
    return (module_name or "").partition(".")[0] == "calib_jax" or (in_library and module_name != "__main__")


def _tokens(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif isinstance(value, types.ModuleType):
        yield value.__name__
    elif isinstance(value, jax.Array | np.ndarray):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        yield str(value.dtype), value.shape, digest(jax.random.key_data(value) if is_key else value)  # type: ignore[arg-type]
    elif id(value) in seen:
        yield list(seen).index(id(value))
    else:
        if not isinstance(value, tuple):  # whether equal tuples are one object is up to the interpreter
            seen[id(value)] = value  # kept alive, so that no other object takes its id
        yield type(value).__qualname__
        for part in _contents(value):
            yield from _tokens(part, seen)
        yield "end"


def _contents(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(map(describe, value))
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, types.FunctionType):
        return _contents_of_function(value)
    if hasattr(value, "__wrapped__"):  # as by jax.jit
        return [value.__wrapped__]
    if _is_record(value):  # by the fields that differ from their default, so that a new one changes nothing
        state: Any = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if not is_at_default(value, f)}
    else:
        state = getattr(value, "__dict__", None) or repr(value)  # an address in it matches nothing, which is safe
    return [state] if _is_installed(type(value).__module__) or not callable(value) else [state, type(value).__call__]


def _contents_of_function(function: types.FunctionType) -> list[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    if _is_installed(function.__module__):
        return [function.__qualname__, cells]
    names = _names_in(function.__code__)
    read = [function.__globals__[name] for name in names if name in function.__globals__]
    # Settings are often attributes of a module or a class of the user's.
    owners = [x for x in read + cells if _is_users(x)]
    attributes = [vars(owner)[name] for owner in owners for name in names if name in vars(owner)]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, cells, read, attributes]


def _is_users(owner: Any) -> bool:
    if isinstance(owner, types.ModuleType):
        return not _is_installed(owner.__name__)
    return isinstance(owner, type) and not _is_installed(owner.__module__)


def _names_in(code: types.CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for constant in inner for name in _names_in(constant))]
