"""A frozen value whose fields are the options and parameters of a spec."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import MISSING, Field, dataclass, fields
from functools import cache, cached_property
from typing import Any, ClassVar, Self, cast, dataclass_transform

from normserve.errors import InvalidSpec
from normserve.spec.options import Spec, parse_value, to_json_value
from normserve.utils.messages import format_value, format_values
from normserve.utils.pickling import StoredValue

_COMMON_OPTIONS = ("columns", "clip", "dtype", "na", "empty_columns")


@dataclass_transform(kw_only_default=True, eq_default=False, frozen_default=True)
class FrozenSpec(StoredValue):
    """A base class that makes each subclass a frozen dataclass, with fields parsed on creation."""

    kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)

    @property
    def spec(self) -> Spec:
        """The kind, options and parameters as JSON types. `from_spec` restores it exactly."""
        spec: Spec = to_json_value(self.get_settings())
        return spec

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the spec as compact JSON with sorted keys."""
        canonical = json.dumps(
            to_json_value(self.get_brief_settings(is_hashed=True)),
            sort_keys=True,
            separators=(",", ":"),
        )
        return hashlib.sha256(canonical.encode()).hexdigest()

    def get_settings(self) -> Spec:
        """Return the spec without converting its values: parameters are read-only arrays."""
        settings: Spec = {"kind": self.kind}
        for name, field in self.get_spec_fields().items():
            # Unset options are omitted, so that adding an option never changes a digest.
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                settings[name] = value
        return settings

    def get_brief_settings(self, *, is_hashed: bool = False) -> Spec:
        """Return `get_settings()` without per-group values. `is_hashed` adds one hash of them."""
        return self.get_settings()

    def get_option_values(self) -> Spec:
        """Return the spec without its parameters."""
        parameter_names = {
            name for name, field in self.get_spec_fields().items() if field.metadata["parameter"]
        }
        return {
            name: to_json_value(value)
            for name, value in self.get_settings().items()
            if name not in parameter_names
        }

    @classmethod
    @cache
    def get_spec_fields(cls) -> dict[str, Field[Any]]:
        """Return the fields that a spec may name: parameters first, and common options last."""
        declared = [field for field in fields(cast(Any, cls)) if "parse" in field.metadata]
        declared.sort(key=lambda f: (not f.metadata["parameter"], f.name in _COMMON_OPTIONS))
        return {field.metadata.get("key") or field.name: field for field in declared}

    @classmethod
    def from_spec(cls, spec: Mapping[str, Any]) -> Self:
        """Return a normalizer with the parameters in `spec`, which must not have a `kind`."""
        cls._check_keys(spec)
        required = [
            name for name, field in cls.get_spec_fields().items() if field.default is MISSING
        ]
        if missing := [name for name in required if name not in spec]:
            raise InvalidSpec(
                f"The {cls.kind} spec lacks {' and '.join(missing)}. Give the parameters, "
                "or fit them on data."
            )
        return cls(**{cls.get_spec_fields()[name].name: value for name, value in spec.items()})

    def __post_init__(self) -> None:
        for name, field in self.get_spec_fields().items():
            self._set_frozen_field(field.name, parse_field(name, field, getattr(self, field.name)))

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes without the cached properties."""
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FrozenSpec) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        arguments = (
            f"{name}={format_value(to_json_value(value))}"
            for name, value in self.get_settings().items()
            if name != "kind"
        )
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _set_frozen_field(self, name: str, value: object) -> None:
        """Set the attribute `name` of this frozen instance. Use it only during construction."""
        object.__setattr__(self, name, value)

    @classmethod
    def _check_keys(cls, spec: Mapping[str, Any]) -> None:
        known = cls.get_spec_fields()
        if "axis" in spec and "feature_axis" in known:
            raise InvalidSpec(
                "There is no option axis, because NumPy's means the opposite. Use feature_axis "
                "for the axes that have separate statistics: -1 for the columns of a table."
            )
        if unknown := [key for key in spec if key not in known]:
            raise InvalidSpec(
                f"{cls.kind} has no option {format_values(unknown)}. It takes {', '.join(known)}."
            )


def parse_field(name: str, field: Field[Any], value: Any) -> Any:
    if value is None and field.default is None:
        return None
    return parse_value(name, field.metadata["parse"], value)
