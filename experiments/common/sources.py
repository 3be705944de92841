"""A user's source files, which stand for their code in the keys of the cache."""

import ast
import hashlib
import importlib.machinery
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

import calib_jax
import experiments

_NOT_USERS = (
    *(sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()),
    *(*calib_jax.__path__, *experiments.__path__),
)


def digests(files: Iterable[Path]) -> list[str]:
    """Of `files`, and then of each file of the user's that they import, directly or not."""
    found = list(files)
    for file in found:  # which grows on the way
        if _is_users(file):
            found += [path for path in dict.fromkeys(_imports(file)) if _is_users(path) and path not in found]
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in found]


def _is_users(file: Path) -> bool:
    return file.suffix == ".py" and not any(file.resolve().is_relative_to(Path(x).resolve()) for x in _NOT_USERS)


def _imports(file: Path) -> Iterator[Path]:
    """Those inside functions too, which need not have run yet."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_along(alias.name, None)
        elif isinstance(node, ast.ImportFrom):
            folders = [str(file.parents[node.level - 1])] if node.level else None
            yield from (path for folder in folders or () for path in Path(folder).glob("__init__.py"))
            for alias in node.names:
                yield from _files_along(".".join(filter(None, [node.module, alias.name])), folders)


def _files_along(dotted: str, folders: list[str] | None) -> Iterator[Path]:
    """The file of each package and module in a dotted name, without running any. None searches as `import` does."""
    for name in dotted.split("."):
        if folders is not None:
            spec = importlib.machinery.PathFinder.find_spec(name, folders)
        else:
            spec = sys.modules[name].__spec__ if name in sys.modules else importlib.util.find_spec(name)
        if spec is None:  # an attribute, or a module that is not installed
            return
        if spec.origin and spec.has_location:
            yield Path(spec.origin)
        folders = list(spec.submodule_search_locations or ())
