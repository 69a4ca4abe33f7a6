"""The table of released paths and fields covers every released pickle, and follows a move."""

import io
import pickle
import sys
import zipfile
from dataclasses import fields, is_dataclass
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

import pytest

from normserve.serializer.module_aliases import AliasFinder
from normserve.serializer.released_pickles import RELEASED_PATHS, rename_fields
from tests.support import skip_unless_available

HERE = Path(__file__).parent
FIXTURES = sorted([*HERE.glob("*/*.pickle"), *HERE.glob("*/*.pt")])
STABLE_PATHS = {"normserve:_unpickle", "normserve.sklearn:NormalizerTransformer"}
CACHES = {"_token", "_rows", "digest", "whole"}


class TableUnpickler(pickle._Unpickler):
    """Resolves paths only through the table, as if all modules had moved, and checks the fields."""

    dispatch = pickle._Unpickler.dispatch.copy()

    def find_class(self, module, name):
        path = f"{module}:{name}"
        if not module.startswith("normserve") or path in STABLE_PATHS:
            return super().find_class(module, name)
        return resolve_name(RELEASED_PATHS[path])

    def load_build(self):
        instance, state = self.stack[-2:]
        if is_dataclass(instance) and isinstance(state, dict):
            current_names = {field.name for field in fields(instance)}
            assert rename_fields(type(instance), state).keys() - CACHES <= current_names
        super().load_build()

    dispatch[pickle.BUILD[0]] = load_build


class TablePickleModule:
    """The `pickle_module` for `torch.load`."""

    Unpickler = TableUnpickler


@pytest.mark.system
@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_the_table_has_every_path_and_field(path):
    if path.suffix == ".pt" or ".module." in path.name:
        skip_unless_available(find_spec("torch"), "torch")
    if zipfile.is_zipfile(path):
        import torch

        assert torch.load(path, pickle_module=TablePickleModule, weights_only=False)
    else:
        loaded = TableUnpickler(io.BytesIO(path.read_bytes())).load()
        # The summary of a kind without parameters comes back as a subclass that can hold columns.
        assert isinstance(pickle.loads(pickle.dumps(loaded)), type(loaded))


@pytest.mark.parametrize("released_path", RELEASED_PATHS)
def test_every_released_path_resolves(released_path):
    if ".torch." in released_path:
        skip_unless_available(find_spec("torch"), "torch")
    module, name = released_path.split(":")
    assert callable(pickle.loads(f"c{module}\n{name}\n.".encode()))
    assert callable(resolve_name(RELEASED_PATHS[released_path]))


@pytest.mark.parametrize(
    "module",
    ["moved.imported", "moved.kept", "moved.deleted", "moved.gone.deleted", "moved.kept.deleted"],
)
def test_an_old_path_resolves_after_a_move(module, tmp_path, monkeypatch):
    (tmp_path / "moved").mkdir()
    for file_name in ("__init__", "imported", "kept", "current"):
        (tmp_path / f"moved/{file_name}.py").write_text("class New: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    try:
        __import__("moved.imported")
        AliasFinder({f"{module}:Old": "moved.current:New"}).install()
        assert pickle.loads(f"c{module}\nOld\n.".encode()) is resolve_name("moved.current:New")
        assert resolve_name("moved.kept:New").__module__ == "moved.kept"
        assert not hasattr(sys.modules[module], "Other")
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "moved"]:
            del sys.modules[name]
