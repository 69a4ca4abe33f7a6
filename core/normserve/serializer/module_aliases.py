"""Resolves the module paths in old pickles, after their modules or classes have moved."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any


class AliasFinder(MetaPathFinder):
    """Gives each old module the names that it has lost, and creates it if it no longer exists.

    `aliases` maps an old `module:name` to the current `module:name`. A name that its module still
    defines is not redirected.
    """

    def __init__(self, aliases: Mapping[str, str]) -> None:
        self._aliases = aliases
        self._modules = {path.partition(":")[0] for path in aliases}
        self._packages = {
            module.rsplit(".", depth)[0]
            for module in self._modules
            for depth in range(1, module.count("."))
        }
        self._modules |= self._packages

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        for name in self._modules & sys.modules.keys():
            self.add_aliases(sys.modules[name])

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in self._modules:
            return None
        finders = (finder for finder in sys.meta_path if not isinstance(finder, AliasFinder))
        specs = (finder.find_spec(fullname, path, target) for finder in finders)
        spec = next(filter(None, specs), None) or ModuleSpec(fullname, None)
        spec.loader = _AliasLoader(self, spec.loader)
        return spec

    def add_aliases(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(self._resolve_alias, module.__name__)

    def _resolve_alias(self, module_name: str, name: str) -> Any:
        if name == "__path__" and module_name in self._packages:
            return []  # The import of a submodule requires it.
        path = f"{module_name}:{name}"
        if (current_path := self._aliases.get(path, path)) == path:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return resolve_name(current_path)


class _AliasLoader(Loader):
    """Adds the aliases to a module, after running its own `loader` if it has one."""

    def __init__(self, finder: AliasFinder, loader: Loader | None) -> None:
        self._finder, self._loader = finder, loader

    def exec_module(self, module: ModuleType) -> None:
        if self._loader is not None and module.__spec__ is not None:
            # Tracebacks, coverage and importlib.resources read the module through its loader.
            module.__loader__ = module.__spec__.loader = self._loader
            self._loader.exec_module(module)
        self._finder.add_aliases(module)
