"""The API calls, implemented once for both clients."""

import json
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

import normserve
from normserve.data.parameters import parse_output_dtype_name
from normserve.errors import InvalidSpec
from normserve.kinds.multi import get_reading_options
from normserve.normalizer import Normalizer
from normserve.refs import Ref, check_alias, check_name
from normserve.spec.options import parse_options
from normserve.utils.messages import format_value
from normserve_client.exchange import Request, RequestFlow
from normserve_client.transforms import Transformed as Transformed
from normserve_client.transforms import TransformOptions as TransformOptions
from normserve_client.transforms import apply as apply
from normserve_client.transforms import format_group
from normserve_client.transforms import revert as revert
from normserve_client.transforms import transform as transform
from normserve_client.uploads import build_upload_request

# The server's JSON unchanged, so that it includes the fields that a newer server adds.
type Description = dict[str, Any]
type Labels = Mapping[str, str] | None

_NORMALIZERS_PATH = "/v1/normalizers"
_FITS_PATH = "/v1/fits"
_PAGE_SIZE = 1000


def fit(
    name: str,
    data: Any,
    *,
    mask: Any = None,
    item: int | str | None = None,
    labels: Labels = None,
    extend: bool = False,
    **spec: Any,
) -> RequestFlow[Description]:
    """Fit on `data` as `normserve.fit` does, and store the result as a new version of `name`.

    The data is streamed. `extend` adds it to the latest version's summary, with that version's
    options.
    """
    server_spec = {}
    if extend:  # Needed to split the data into frames along a non-feature axis.
        server_spec = get_reading_options((yield from describe(name))["spec"])
    request = build_upload_request(data, mask, item, spec, server_spec)
    request.method = "POST"
    request.path = f"{_NORMALIZERS_PATH}/{check_name(name)}/fit"
    request.query = {"spec": _to_json(spec), "extend": extend or None} | _build_label_query(labels)
    return (yield from _request_json(request.with_idempotency_key()))


def open_fit(name: str, *, labels: Labels = None, **spec: Any) -> RequestFlow[str]:
    """Open a multipart fit for `name`, and return its id."""
    body = _encode_json_body(name=name, spec=spec, labels=dict(labels or {}))
    return str(
        (yield from _request_json(Request("POST", _FITS_PATH, body=body).with_idempotency_key()))[
            "id"
        ]
    )


def put_part(
    fit_id: str,
    part: int,
    data: Any,
    *,
    mask: Any = None,
    item: int | str | None = None,
    **read_options: Any,
) -> RequestFlow[Description]:
    """Upload `data` or its `Summary` as part number `part` (from 1), replacing any earlier one."""
    server_spec = (yield from fit_progress(fit_id))["spec"]
    request = build_upload_request(data, mask, item, read_options, server_spec)
    if markers := read_options.pop("na", None):
        request.query = {"na": json.dumps(list(map(str, markers)))}
    parse_options("A part", {}, read_options)
    request.method = "PUT"
    request.path = f"{_build_fit_path(fit_id)}/parts/{int(part)}"
    return (yield from _request_json(request.with_idempotency_key()))


def commit_fit(fit_id: str, parts: int) -> RequestFlow[Description]:
    """Create a version from parts 1 to `parts`. Raise `Conflict` if any are missing."""
    body = _encode_json_body(parts=parts)
    return (
        yield from _request_json(
            Request("POST", f"{_build_fit_path(fit_id)}/commit", body=body).with_idempotency_key()
        )
    )


def fit_progress(fit_id: str) -> RequestFlow[Description]:
    """Return the received parts of the fit `fit_id`, and its expiry time."""
    return (yield from _request_json(Request("GET", _build_fit_path(fit_id))))


def abandon_fit(fit_id: str) -> RequestFlow[None]:
    """Delete the open fit `fit_id` and its parts."""
    yield Request("DELETE", _build_fit_path(fit_id)).with_idempotency_key()


def register(
    name: str,
    normalizer: Normalizer | Mapping[str, Any] | bytes,
    *,
    labels: Labels = None,
    **options: Any,
) -> RequestFlow[Description]:
    """Store `normalizer` as a new version of `name`, unless the latest version is identical.

    `normalizer` may also be a spec or the bytes of a file. A new label in `labels` creates a new
    version. `options` are `format` and those of the format, as in `normserve.loads`.
    """
    if isinstance(normalizer, Normalizer):
        body = normserve.dumps(normalizer, summary=True)  # So that `extend` works on it.
    elif isinstance(normalizer, bytes | bytearray | memoryview):
        body = bytes(normalizer)
    elif isinstance(normalizer, Mapping):
        body = _to_json(dict(normalizer)).encode()
    else:
        raise InvalidSpec(
            f"Expected a normalizer, a spec or bytes, but got {format_value(normalizer)}. "
            "For a file, pass normserve.load(path)."
        )
    query = _build_query(options) | _build_label_query(labels)
    return (
        yield from _request_json(
            Request(
                "PUT", f"{_NORMALIZERS_PATH}/{check_name(name)}", query, body
            ).with_idempotency_key()
        )
    )


def describe(ref: str) -> RequestFlow[Description]:
    """Return the spec, fit statistics, aliases, labels and warnings of the version `ref`."""
    return (yield from _request_json(Request("GET", build_ref_path(ref))))


def drift(ref: str, *, window: str | None = None) -> RequestFlow[Description]:
    """Compare the inputs of `ref` in `window` with the fit: `status`, `findings` and `faults`."""
    return (
        yield from _request_json(Request("GET", f"{build_ref_path(ref)}/drift", {"window": window}))
    )


def drift_history(
    ref: str,
    *,
    window: str | None = None,
    step: str | None = None,
    features: Sequence[str | int] = (),
) -> RequestFlow[Description]:
    """Return the drift metrics per `step` as `points`, for `features` or else the worst ones."""
    feature_list = [features] if isinstance(features, str) else list(features)
    query = {"window": window, "step": step, "feature": feature_list}
    return (yield from _request_json(Request("GET", f"{build_ref_path(ref)}/drift/history", query)))


def add_drift_aggregates(ref: str, aggregates: Description) -> RequestFlow[None]:
    """Upload `aggregates` of locally applied inputs. `load(ref, watch=True)` calls this."""
    body = _to_json(aggregates).encode()
    headers = {"Content-Type": "application/json"}
    yield Request("POST", f"{build_ref_path(ref)}/drift/aggregates", body=body, headers=headers)


def drift_policy(name: str) -> RequestFlow[Description]:
    """Return the drift thresholds and ignored features, which apply to all versions of `name`."""
    return (yield from _request_json(Request("GET", _build_policy_path(name))))


def set_drift_policy(name: str, **policy: Any) -> RequestFlow[Description]:
    """Replace the drift policy of `name`, and return it. Omitted fields get their defaults.

    `ignore` lists features by name or index. The thresholds are `mean_shift`, `psi`,
    `out_of_range`, `missing` and `unseen_share`.
    """
    if isinstance(ignore := policy.get("ignore"), Set | range):
        policy["ignore"] = list(ignore)
    body = _to_json(policy).encode()
    return (
        yield from _request_json(
            Request("PUT", _build_policy_path(name), body=body).with_idempotency_key()
        )
    )


def delete_drift_policy(name: str) -> RequestFlow[None]:
    """Reset the drift policy of `name` to the default."""
    yield Request("DELETE", _build_policy_path(name)).with_idempotency_key()


def groups(
    ref: str, *, group: Any = None, member: str | None = None
) -> RequestFlow[list[Description]]:
    """Return the row number and the spec of each group of `ref`, or only of `group`."""
    # Each page must be of the same version, even if the ref moves meanwhile.
    version = yield from describe(ref)
    path = f"{build_ref_path(version['name'])}@{version['version']}/groups"
    return (yield from _fetch_all_pages(path, {"group": format_group(group), "member": member}))


def blob(ref: str, *, format: str = "native", **options: Any) -> RequestFlow[bytes]:
    """Return the version `ref` serialized in `format`."""
    response = yield Request(
        "GET", f"{build_ref_path(ref)}/blob", {"format": format} | _build_query(options)
    )
    return bytes(response.read_content())


def list_normalizers(*, labels: Labels = None) -> RequestFlow[list[Description]]:
    """Return each name's newest version that has all `labels`."""
    return (yield from _fetch_all_pages(_NORMALIZERS_PATH, _build_label_query(labels)))


def versions(name: str, *, labels: Labels = None) -> RequestFlow[list[Description]]:
    """Return the versions of `name` that have all `labels`, oldest first."""
    return (
        yield from _fetch_all_pages(
            f"{_NORMALIZERS_PATH}/{check_name(name)}/versions", _build_label_query(labels)
        )
    )


def delete(ref: str, *, all: bool = False) -> RequestFlow[None]:
    """Delete the version `ref`, as in `name@3`, or with `all=True` all versions of a name."""
    yield Request("DELETE", build_ref_path(ref), {"all": all}).with_idempotency_key()


def prune(
    name: str, *, keep: int, keep_rollback: bool = True, dry_run: bool = False
) -> RequestFlow[Description]:
    """Delete all but the newest `keep` versions and aliased ones. Return `deleted` and `kept`.

    The version that a rollback of each alias would restore is kept too, unless `keep_rollback` is
    false.
    """
    body = _encode_json_body(keep=keep, keep_rollback=keep_rollback, dry_run=dry_run)
    path = f"{_NORMALIZERS_PATH}/{check_name(name)}/prune"
    return (yield from _request_json(Request("POST", path, body=body).with_idempotency_key()))


def set_alias(
    name: str,
    alias: str,
    version: int,
    *,
    expected_version: int | None = None,
    comment: str | None = None,
) -> RequestFlow[Description]:
    """Point `alias` at `version`.

    Raise `Conflict` if it is not at `expected_version` (0: absent).
    """
    body = _encode_json_body(version=version, expected_version=expected_version, comment=comment)
    return (
        yield from _request_json(
            Request("PUT", _build_alias_path(name, alias), body=body).with_idempotency_key()
        )
    )


def rollback(
    name: str, alias: str, *, expected_version: int | None = None, comment: str | None = None
) -> RequestFlow[Description]:
    """Undo the last move of `alias`, and return the new `version`. Each call goes further back."""
    body = _encode_json_body(expected_version=expected_version, comment=comment)
    path = f"{_build_alias_path(name, alias)}/rollback"
    return (yield from _request_json(Request("POST", path, body=body).with_idempotency_key()))


def delete_alias(
    name: str, alias: str, *, expected_version: int | None = None, comment: str | None = None
) -> RequestFlow[None]:
    """Delete `alias`. Its history is kept."""
    query = {"expected_version": expected_version}
    body = _encode_json_body(comment=comment) if comment else None
    yield Request("DELETE", _build_alias_path(name, alias), query, body).with_idempotency_key()


def alias_history(name: str, alias: str) -> RequestFlow[Description]:
    """Return the current version of `alias`, and all its moves."""
    return (yield from _request_json(Request("GET", _build_alias_path(name, alias))))


def ready() -> RequestFlow[None]:
    """Raise `Unavailable` unless the service is ready."""
    yield Request("GET", "/readyz")


def _request_json(request: Request) -> RequestFlow[Description]:
    description: Description = (yield request).parse_json()
    return description


def _fetch_all_pages(path: str, query: dict[str, object]) -> RequestFlow[list[Description]]:
    items = []
    cursor = None
    while True:
        page = yield from _request_json(
            Request("GET", path, {"limit": _PAGE_SIZE, "cursor": cursor} | query)
        )
        items += page["items"]
        if (cursor := page["next"]) is None:
            return items


def _build_fit_path(fit_id: str) -> str:
    return f"{_FITS_PATH}/{check_name(fit_id, 'fit id')}"


def build_ref_path(ref: str) -> str:
    Ref.parse(ref)
    return f"{_NORMALIZERS_PATH}/{ref}"


def _build_policy_path(name: str) -> str:
    return f"{_NORMALIZERS_PATH}/{check_name(name)}/drift-policy"


def _build_alias_path(name: str, alias: str) -> str:
    return f"{_NORMALIZERS_PATH}/{check_name(name)}/aliases/{check_alias(alias)}"


def _build_query(options: Mapping[str, object]) -> dict[str, Any]:
    return {
        key: _to_json(dict(value)) if isinstance(value, Mapping) else value
        for key, value in options.items()
    }


def _build_label_query(labels: Labels) -> dict[str, Any]:
    return {
        "label": [
            f"{check_name(key, 'label key')}:{value}" for key, value in (labels or {}).items()
        ]
    }


def _encode_json_body(**fields: object) -> bytes:
    """Encode the `fields` that are not None as JSON. The server has defaults for the others."""
    return _to_json({key: value for key, value in fields.items() if value is not None}).encode()


def _to_json(value: object) -> str:
    def convert_unserializable(item: Any) -> Any:
        if isinstance(item, np.dtype | type):
            return parse_output_dtype_name(item)
        if hasattr(item, "tolist"):
            return item.tolist()
        raise InvalidSpec(f"{format_value(item)} cannot be part of a spec.")

    return json.dumps(value, default=convert_unserializable, separators=(",", ":"))
