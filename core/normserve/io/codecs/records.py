"""Records in a JSON or msgpack body, and their envelopes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

from normserve.data.tables.records import Record
from normserve.data.tensor import Tensor, create_integer_nulls_error
from normserve.errors import InvalidTensor
from normserve.utils.files import Buffer
from normserve.utils.messages import format_value, format_values

INSTANCES = "instances"
# The keys of a request to TensorFlow Serving, KServe or Vertex AI.
ENVELOPE_KEYS = frozenset((INSTANCES, "signature_name", "parameters"))
# Appended to errors about the structure of a body.
BODY_FORMS_HINT = (
    "A body is rows, as in [[1, 2]]; a tensor, as in "
    '{"dtype": "float32", "shape": [1, 2], "data": [1, 2]}; a record, as in {"age": 31}; a list of '
    'records, as in [{"age": 31}]; rows or records within {"instances": [[1, 2]]}; or the members '
    'of a multi, as in {"tensors": {"x": [[1, 2]]}}.'
)


@dataclass(slots=True)
class RecordBody:
    """The records of a body, with the information needed to reply in the same form."""

    rows: list[Record]
    # A dict is a body with the records under `instances`. Its other keys pass through.
    envelope: Literal["record", "list"] | dict[str, Any]
    # The body if it was JSON, to preserve the text of numbers in passthrough fields.
    json: Buffer | None = None
    # In a result: the fields that were transformed.
    transformed: Tensor | None = None
    # In a result: the names of the fields that were overwritten. A recipe may only read some.
    changed_fields: Sequence[str] = ()

    @staticmethod
    def try_create(value: object, json: Buffer | None = None) -> RecordBody | None:
        """Return the records in the decoded `value`, or None if it holds rows or tensors."""
        if isinstance(value, list):
            return RecordBody(value, "list", json) if _is_first_item_dict(value) else None
        if not isinstance(value, dict) or "data" in value or "tensors" in value:
            return None
        if is_instances_envelope(value):
            rows = value[INSTANCES]
            return RecordBody(rows, value, json) if _is_first_item_dict(rows) else None
        if all(isinstance(field, (list, dict)) for field in value.values()):
            actual = (
                f"a map of {format_values(value)} without a single value"
                if value
                else format_value(value)
            )
            raise InvalidTensor(
                f"Expected a tensor or a record, but got {actual}. {BODY_FORMS_HINT}"
            )
        return RecordBody([value], "record", json)

    def as_tensor(self) -> Tensor:
        """Return the transformed fields of a result, for an encoding that has no records."""
        result = cast(Tensor, self.transformed)
        names = result.columns or ()
        if result.data.dtype.kind in "iu" and any(None in map(row.get, names) for row in self.rows):
            raise create_integer_nulls_error("JSON or msgpack")
        return result

    def to_document(self) -> Any:
        """Return the records in their original envelope."""
        if self.envelope == "record":
            return self.rows[0]
        return self.rows if self.envelope == "list" else self.envelope | {INSTANCES: self.rows}


def is_instances_envelope(value: object) -> bool:
    """Return whether `value` is an `instances` request, as in TensorFlow Serving and KServe."""
    return (
        isinstance(value, dict)
        and isinstance(value.get(INSTANCES), list)
        and ENVELOPE_KEYS.issuperset(value)
    )


def _is_first_item_dict(items: list[object]) -> bool:
    return bool(items) and isinstance(items[0], dict)
