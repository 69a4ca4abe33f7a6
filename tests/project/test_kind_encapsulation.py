"""Code outside kinds/ uses a normalizer's interface, and never branches on its kind."""

import ast

import pytest

from normserve.kinds import KINDS
from normserve.normalizer import Normalizer
from tests.support import ROOT

# These foreign formats can hold only certain kinds.
ALLOWED = {
    "interop/mindspore.py",
    "interop/nd4j/arithmetic.py",
    "interop/nd4j/strategies.py",
}
CLASSES = {
    base.__name__
    for kind in KINDS.values()
    for base in kind.__mro__
    if issubclass(base, Normalizer) and base is not Normalizer
}


def mentions_kind_class(node):
    return any(
        getattr(child, "id", getattr(child, "attr", None)) in CLASSES for child in ast.walk(node)
    )


def mentions_kind_name(node):
    return any(isinstance(child, ast.Constant) and child.value in KINDS for child in ast.walk(node))


def is_kind_check(node):
    match node:
        case ast.Call(func=ast.Name(id="isinstance" | "issubclass"), args=[_, classes]):
            return mentions_kind_class(classes)
        case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[owner, ast.Constant(), *_]):
            return "normalizer" in ast.unparse(owner)
        case ast.MatchClass(cls=cls):
            return mentions_kind_class(cls)
        case ast.Match(subject=subject, cases=cases) if "kind" in ast.unparse(subject):
            return any(mentions_kind_name(case.pattern) for case in cases)
        case ast.Compare(left=ast.Constant(value="members")):
            return True
        case ast.Compare():
            return mentions_kind_class(node) or (
                "kind" in ast.unparse(node) and mentions_kind_name(node)
            )
    return False


def find_kind_checks(source):
    return [node.lineno for node in ast.walk(ast.parse(source)) if is_kind_check(node)]


@pytest.mark.system
def test_only_kinds_and_foreign_formats_test_for_a_kind():
    lines_by_path = {
        path.relative_to(package).as_posix(): lines
        for package in ROOT.glob("*/normserve*/")
        for path in package.rglob("*.py")
        if package / "kinds" not in path.parents and (lines := find_kind_checks(path.read_text()))
    }
    assert {name: lines for name, lines in lines_by_path.items() if name not in ALLOWED} == {}
    assert lines_by_path.keys() == ALLOWED


@pytest.mark.parametrize(
    "source",
    [
        "isinstance(x, Image | int)",
        "issubclass(x, base.FeatureKind)",
        "type(x) is Multi",
        "x.kind in ('image', 'multi')",
        "'members' in spec",
        "getattr(normalizer, 'layout', None)",
        "match x:\n case Quantile(): pass",
        "match x.kind:\n case 'power': pass",
    ],
)
def test_every_form_of_kind_check_is_detected(source):
    assert find_kind_checks(source)
