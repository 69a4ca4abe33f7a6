"""The `nn.Module` that runs the programs: its members, its buffers, casts and checkpoints."""

import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from normserve.data.features import Shape
from normserve.data.layout import Ints
from normserve.data.transform_options import Direction
from normserve.engine.groups.names import GroupNames
from normserve.errors import (
    FeatureMismatch,
    InvalidGroup,
    InvalidInput,
    InvalidTensor,
    NotRevertible,
    UnknownMember,
)
from normserve.interop.torch.programs import ProgramCache, run_program
from normserve.normalizer import Normalizer
from normserve.serializer.pickles import create_reduction
from normserve.serializer.released_pickles import convert_module_state
from normserve.utils.messages import check_type, format_value, format_values, prefix_member_errors
from normserve.utils.pickling import Reduction, create_empty

# The buffers of the parameters. Their number and content may change between releases.
_TABLE_NAME = re.compile(r"table\d+")


def create_module(normalizer: Normalizer, dtype: torch.dtype | None) -> NormalizerModule:
    check_type("normalizer", normalizer, Normalizer)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise InvalidInput(
            f"dtype must be one of torch's float dtypes, but got {format_value(dtype)}."
        )
    members = normalizer.named_members
    return (
        _SingleModule(normalizer, dtype)
        if members is None
        else _MultiModule(normalizer, members, dtype)
    )


def create_empty_module(is_multi: bool) -> NormalizerModule:
    """Return a module without attributes, which `__setstate__` initializes."""
    return create_empty(_MultiModule) if is_multi else create_empty(_SingleModule)


class NormalizerModule(nn.Module):
    """A normalizer inside a model. Make one with `to_module`.

    Its buffers follow the model to any device, but their values and dtypes never change.
    """

    # The attributes that `_restore` sets, which a pickle therefore omits.
    _DERIVED_ATTRIBUTES: ClassVar[tuple[str, ...]] = ("kind", "digest", "groups")
    # In the order of their row indices.
    groups: GroupNames | None = None

    def __init__(self, normalizer: Normalizer) -> None:
        super().__init__()
        self.kind, self.digest = normalizer.kind, normalizer.digest
        self.groups = normalizer.groups

    def forward(self, data: Any, member: Any = None, groups: Any = None) -> Any:
        """Normalize `data`. A multi takes a dict of tensors, or one tensor and its `member`.

        `groups` is a tensor from `group_rows`. It may be passed at the position of `member`.
        """
        if isinstance(member, Tensor | Mapping):  # Tracing passes inputs by position.
            member, groups = None, member
        return self._transform("apply", data, None, member, groups)

    def revert(
        self, data: Any, context: Any = None, member: str | None = None, groups: Any = None
    ) -> Any:
        """Invert `forward`. For a `per_sample`, `context` must be the window that was applied."""
        return self._transform("revert", data, context, member, groups)

    def group_rows(self, groups: Any, member: str | None = None) -> Tensor:
        """Return the row index of each of `groups`, which `forward` and `revert` take."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"{self.kind}, digest={self.digest[:12]}"

    def __reduce__(self) -> Reduction:
        return *create_reduction(
            "torch module", isinstance(self, _MultiModule)
        ), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        """Return torch's and the user's attributes. A subclass adds the state that rebuilds it."""
        attributes = super().__getstate__()
        for name in self._DERIVED_ATTRIBUTES:
            attributes.pop(name, None)
        attributes["_buffers"] = _omit_tables(attributes["_buffers"])
        return {"attributes": attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_released = "_modules" in state
        self._restore(convert_module_state(state) if is_released else state)

    def _restore(self, state: dict[str, Any]) -> None:
        super().__setstate__(state["attributes"])

    def _get_name(self) -> str:
        return "NormalizerModule"

    def _transform(
        self, direction: Direction, data: Any, context: Any, member: str | None, groups: Any
    ) -> Any:
        raise NotImplementedError


class _SingleModule(NormalizerModule):
    """The module of a normalizer of one tensor."""

    _DERIVED_ATTRIBUTES = (
        *NormalizerModule._DERIVED_ATTRIBUTES,
        *("_programs", "_requested_dtype", "_follows_casts", "_model_dtype"),
    )

    def __init__(self, normalizer: Normalizer, dtype: torch.dtype | None) -> None:
        super().__init__(normalizer)
        self._programs, self._requested_dtype = ProgramCache(normalizer), dtype
        self._follows_casts = dtype is None and normalizer.dtype is None
        # The dtype that the enclosing model was last cast to.
        self._model_dtype = torch.float32
        for name, values in self._create_buffers(None).items():
            self.register_buffer(name, values)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "normalizer": self._programs.normalizer,
            "dtype": self._requested_dtype,
            "model_dtype": self._model_dtype,
        }

    def _restore(self, state: dict[str, Any]) -> None:
        _SingleModule.__init__(self, state["normalizer"], state["dtype"])
        super()._restore(state)
        self._model_dtype = state["model_dtype"]
        # The saved digest is on the device that `torch.load` has chosen.
        device = self.get_buffer("sha256").device
        self._buffers = _omit_tables(state["attributes"]["_buffers"]) | self._create_buffers(device)

    def group_rows(self, groups: Any, member: str | None = None) -> Tensor:
        rows = self._programs.get_group_rows(groups)
        return torch.from_numpy(rows).to(self.get_buffer("sha256").device)

    def _transform(
        self, direction: Direction, data: Any, context: Any, member: str | None, groups: Any
    ) -> Tensor:
        if member is not None:
            raise UnknownMember(f"There is no member {member!r}: a {self.kind} takes one tensor.")
        _check_tensor("data", data)
        program = self._programs.get((direction, data.ndim, data.dtype))
        _check_shape(data, program.shape)
        contexts = _validate_context(context, data, program.context_axes)
        result = run_program(
            program,
            [data, *contexts, *_validate_group_rows(groups, data, self.groups is not None)],
            self,
        )
        if direction == "apply" and result.is_floating_point():
            result = result.to(self._choose_result_dtype(data.dtype, result.dtype))
        return result.contiguous()

    def _choose_result_dtype(self, source: torch.dtype, default_dtype: torch.dtype) -> torch.dtype:
        """Return the dtype of a cast model, unless `source` is a wider float, as torch does."""
        is_wider = source.is_floating_point and source.itemsize > self._model_dtype.itemsize
        if self._follows_casts and self._model_dtype != torch.float32 and not is_wider:
            return self._model_dtype
        return self._requested_dtype or default_dtype

    def _create_buffers(self, device: torch.device | None) -> dict[str, Tensor]:
        """Return new buffers on `device`, with the normalizer's exact parameters."""
        digest = torch.tensor(list(bytes.fromhex(self.digest)), dtype=torch.uint8, device=device)
        tables = self._programs.tables.items()
        return {"sha256": digest} | {name: torch.tensor(x, device=device) for name, x in tables}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the device of the conversion `fn`, such as `to`, but only record its dtype."""
        before = dict(self.named_buffers())
        probe = fn(self.get_buffer("sha256").new_empty(0, dtype=self._model_dtype))
        if probe.is_floating_point():
            self._model_dtype = probe.dtype
        # An in-place conversion, such as `share_memory`, keeps the existing buffers.
        if any(fn(buffer) is not buffer for buffer in before.values()):
            for name, values in self._create_buffers(probe.device).items():
                setattr(self, name, values)
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Check that `state` has this normalizer's digest, and keep the exact parameters.

        The checkpoint's tables may have been cast to half precision, so they are not read.
        """
        *_, missing_keys, _, errors = rest
        key = f"{prefix}sha256"
        saved = state.get(key)
        if saved is None:
            missing_keys.append(key)
        elif (saved_digest := bytes(saved.to(torch.uint8).tolist()).hex()) != self.digest:
            errors.append(
                f"{key}: the checkpoint was saved with the normalizer of digest {saved_digest}, "
                f"but this module holds {self.digest}. Build the module from the checkpoint's "
                "normalizer."
            )
        elif self.get_buffer("sha256").is_meta and rest[0].get("assign_to_params_buffers"):
            self.to_empty(device=saved.device)


class _MultiModule(NormalizerModule):
    """The module of a multi, with a module for each member."""

    _DERIVED_ATTRIBUTES = (*NormalizerModule._DERIVED_ATTRIBUTES, "_member_indices")

    def __init__(
        self, normalizer: Normalizer, members: Mapping[str, Normalizer], dtype: torch.dtype | None
    ) -> None:
        super().__init__(normalizer)
        # Members are stored by index, because the name of a submodule cannot contain a dot.
        self._member_indices = {name: index for index, name in enumerate(sorted(members))}
        self.members = nn.ModuleList()
        for name in self._member_indices:
            with prefix_member_errors(name):
                self.members.append(_SingleModule(members[name], dtype))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "digest": self.digest,
            "member_names": list(self._member_indices),
        }

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self.kind, self.digest = "multi", state["digest"]
        self._member_indices = {name: index for index, name in enumerate(state["member_names"])}

    def group_rows(self, groups: Any, member: str | None = None) -> Tensor:
        rows: Tensor = self._get_member(member)[1].group_rows(groups)
        return rows

    def _transform(
        self, direction: Direction, data: Any, context: Any, member: str | None, groups: Any
    ) -> Any:
        if isinstance(data, Mapping) and member is None:
            contexts = {} if context is None else context
            if not isinstance(contexts, Mapping):
                raise InvalidTensor("If data is a map of members, context must also be a map.")
            rows = groups if isinstance(groups, Mapping) else dict.fromkeys(data, groups)
            return {
                name: self._transform(
                    direction, data[name], contexts.get(name), name, rows.get(name)
                )
                for name in data
            }
        name, module = self._get_member(member)
        with prefix_member_errors(name):
            return module._transform(direction, data, context, None, groups)

    def _get_member(self, member: str | None) -> tuple[str, Any]:
        if member is None and len(self._member_indices) == 1:
            [member] = self._member_indices
        if member not in self._member_indices:
            raise UnknownMember(
                f"Expected a map of tensors or a member=, among "
                f"{format_values(self._member_indices, 64)}, "
                f"but got the member {format_value(member)}."
            )
        return member, self.members[self._member_indices[member]]


def _omit_tables(buffers: Mapping[str, Tensor | None]) -> dict[str, Tensor | None]:
    return {name: buffer for name, buffer in buffers.items() if not _TABLE_NAME.fullmatch(name)}


def _check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise InvalidTensor(f"{name} must be a torch.Tensor, but is a {type(value).__name__}.")
    if value.is_complex():
        raise InvalidTensor(f"{name} must be real, but is {value.dtype}.")


def _validate_context(context: Any, data: Tensor, free_axes: Ints | None) -> list[Tensor]:
    """Return `context` as a list of extra inputs, which is empty if `free_axes` is None."""
    if free_axes is None:
        if context is not None:
            raise InvalidTensor("context is only valid for a per_sample, or a recipe with one.")
        return []
    if context is None:
        raise NotRevertible("This revert needs the window that was applied, as context.")
    _check_tensor("context", context)
    if context.ndim != data.ndim or not all(
        context.shape[axis] > 0 if axis in free_axes else context.shape[axis] == data.shape[axis]
        for axis in range(data.ndim)
    ):
        raise FeatureMismatch(
            f"context must have the data's shape {tuple(data.shape)}, except for any positive "
            f"length along the axes {free_axes}, but has the shape {tuple(context.shape)}."
        )
    # The context keeps its full precision, even if `data` is in half precision.
    return [context.double()]


def _validate_group_rows(rows: Any, data: Tensor, has_groups: bool) -> list[Tensor]:
    """Return the group indices `rows` as a list of extra inputs, empty unless `has_groups`."""
    if not has_groups:
        if rows is not None:
            raise InvalidGroup("groups is only valid for a normalizer that was fitted by groups.")
        return []
    is_integer_tensor = isinstance(rows, Tensor) and rows.dtype in (torch.int32, torch.int64)
    if not is_integer_tensor or rows.shape != data.shape[:1]:
        raise InvalidGroup(
            f"groups must be a tensor of {data.shape[0]} row indices, one per index of axis 0. "
            "Create it with the module's group_rows."
        )
    return [rows.long()]


def _check_shape(data: Tensor, shape: Shape) -> None:
    """Raise if the feature axes of `data` differ from `shape`, which torch might broadcast."""
    for axis, length in enumerate(shape):
        if isinstance(length, int) and data.shape[axis] != length:
            raise FeatureMismatch(
                f"Expected {length} along axis {axis}, but shape {tuple(data.shape)} has "
                f"{data.shape[axis]} there."
            )
