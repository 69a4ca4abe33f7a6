"""The error hierarchy. Each class has a stable code and an HTTP status.

NormserveError
├── InvalidInput                422  decodable, but wrong
│   ├── InvalidSpec
│   ├── InvalidTensor
│   │   ├── InvalidLayout
│   │   └── FeatureMismatch
│   ├── InvalidData
│   ├── InvalidName
│   ├── InvalidGroup
│   ├── UnknownMember
│   ├── NotRevertible
│   ├── NotExportable
│   └── IdempotencyMismatch
├── DecodeError                 400  bytes that cannot be read
│   ├── Truncated
│   └── DamagedBlob
├── UnsupportedFormat           415
├── NotAcceptable               406
├── LimitExceeded               413
├── Unauthorized                401
├── Forbidden                   403
├── TooSlow                     408
├── NotFound                    404
├── Conflict                    409
└── Unavailable                 503
"""

from typing import ClassVar

__all__ = [
    "Conflict",
    "DamagedBlob",
    "DecodeError",
    "FeatureMismatch",
    "Forbidden",
    "IdempotencyMismatch",
    "InvalidData",
    "InvalidGroup",
    "InvalidInput",
    "InvalidLayout",
    "InvalidName",
    "InvalidSpec",
    "InvalidTensor",
    "LimitExceeded",
    "NormserveError",
    "NotAcceptable",
    "NotExportable",
    "NotFound",
    "NotRevertible",
    "TooSlow",
    "Truncated",
    "Unauthorized",
    "Unavailable",
    "UnknownMember",
    "UnsupportedFormat",
]


class NormserveError(Exception):
    """The base class of all errors that normserve raises intentionally."""

    code: ClassVar[str] = "error"
    status: ClassVar[int] = 500


class InvalidInput(NormserveError, ValueError):
    """The input was decoded, but is invalid."""

    code = "invalid_input"
    status = 422


class InvalidSpec(InvalidInput):
    """A kind, option or parameter is unknown, missing or out of range."""

    code = "invalid_spec"


class InvalidTensor(InvalidInput):
    """A tensor's dtype, shape, data, mask or columns are invalid."""

    code = "invalid_tensor"


class InvalidLayout(InvalidTensor):
    """A layout is inconsistent, or exceeds the bounds of its buffer."""

    code = "invalid_layout"


class FeatureMismatch(InvalidTensor):
    """The data's features differ from the fitted ones."""

    code = "feature_mismatch"


class InvalidData(InvalidInput):
    """The values have no valid result, such as infinity in a fit, or NaN as an integer."""

    code = "invalid_data"


class InvalidName(InvalidInput):
    """A name, ref, alias or label is not well formed."""

    code = "invalid_name"


class InvalidGroup(InvalidInput):
    """A row's group is missing, null, neither a string nor an integer, or was not fitted."""

    code = "invalid_group"


class UnknownMember(InvalidInput):
    """The member name for a multi is missing or unknown."""

    code = "unknown_member"


class NotExportable(InvalidInput):
    """The target format cannot reproduce the normalizer's results."""

    code = "not_exportable"


class NotRevertible(InvalidInput):
    """The normalizer discards information that a revert would need."""

    code = "not_revertible"


class IdempotencyMismatch(InvalidInput):
    """An idempotency key was reused for a different request."""

    code = "idempotency_mismatch"


class DecodeError(NormserveError, ValueError):
    """The bytes do not conform to their format."""

    code = "undecodable"
    status = 400


class Truncated(DecodeError):
    """The bytes end early. `needed` is the minimum total length that could be complete."""

    code = "truncated"

    def __init__(self, message: str, needed: int = 0) -> None:
        super().__init__(message)
        self.needed = needed


class DamagedBlob(DecodeError):
    """A stored normalizer has a wrong checksum or an invalid structure."""

    code = "damaged_blob"


class UnsupportedFormat(NormserveError, ValueError):
    """A format, format version or media type that this release does not handle."""

    code = "unsupported_format"
    status = 415


class LimitExceeded(NormserveError, ValueError):
    """The input exceeds a configured limit."""

    code = "limit_exceeded"
    status = 413


class Unauthorized(NormserveError):
    """The request's key is missing or unknown."""

    code = "unauthorized"
    status = 401


class Forbidden(NormserveError):
    """The key lacks permission, or the request is cross-site."""

    code = "forbidden"
    status = 403


class NotAcceptable(NormserveError):
    """The request's Accept header excludes every encoding of the response."""

    code = "not_acceptable"
    status = 406


class TooSlow(NormserveError):
    """The request body timed out."""

    code = "too_slow"
    status = 408


class NotFound(NormserveError, LookupError):
    """No such normalizer, version, alias or route."""

    code = "not_found"
    status = 404


class Conflict(NormserveError):
    """The write conflicts with the stored state."""

    code = "conflict"
    status = 409


class Unavailable(NormserveError):
    """The server or its store is unreachable. A retry may succeed."""

    code = "unavailable"
    status = 503


def get_error_class(code: str) -> type[NormserveError]:
    """Return the error class with `code`, or the base class for a code of a newer release."""
    pending = [NormserveError]
    for candidate in pending:
        if candidate.code == code:
            return candidate
        pending += candidate.__subclasses__()
    return NormserveError
