"""Multipart fits that have not expired."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from normserve.errors import Conflict, NotFound
from normserve.spec.options import Spec
from normserve.utils.messages import format_value
from normserve_service.store.database import Query, prepare_deletion
from normserve_service.store.records import WriteReply, make_timestamp


@dataclass(frozen=True)
class OpenFit:
    id: str
    name: str
    # Parsed on demand, since it may list a million columns.
    spec_json: str
    labels: dict[str, str]
    expires_at: str
    # The checksum of each received part, by part number. A commit deletes the parts' contents.
    parts: dict[int, str]
    # The resulting version and the commit's reply. Both are None before the commit.
    version: int | None
    reply: WriteReply | None

    def parse_spec(self) -> Spec:
        spec: dict[str, Any] = json.loads(self.spec_json)
        return spec


class OpenFitTable:
    def __init__(self, query: Query) -> None:
        self._query = query

    def get(self, fit_id: str, is_visible: Callable[[str], bool] = lambda _: True) -> OpenFit:
        """Return the fit `fit_id`.

        Raise `NotFound` if it is absent or its name fails `is_visible`.
        """
        columns = "name, spec, labels, expires_at, version, status, body"
        sql = f"SELECT {columns} FROM fits WHERE id = ? AND expires_at > ?"
        if not (rows := self._query(sql, fit_id, make_timestamp())) or not is_visible(rows[0][0]):
            raise NotFound(
                f"There is no open fit {format_value(fit_id)}. It may have expired, "
                "or been abandoned."
            )
        [(name, spec, labels, expires_at, version, status, body)] = rows
        sql = "SELECT number, checksum FROM fit_parts WHERE id = ? ORDER BY number"
        parts = dict(self._query(sql, fit_id))
        reply = None if version is None else WriteReply(status, bytes(body))
        return OpenFit(fit_id, name, spec, json.loads(labels), expires_at, parts, version, reply)

    def get_uncommitted(self, fit_id: str) -> OpenFit:
        fit = self.get(fit_id)
        if fit.version is not None:
            raise Conflict(f"The fit is committed already, as {fit.name}@{fit.version}.")
        return fit

    def get_part(self, fit_id: str, part_number: int) -> bytes | None:
        sql = "SELECT content FROM fit_parts WHERE id = ? AND number = ?"
        rows = self._query(sql, fit_id, part_number)
        return bytes(rows[0][0]) if rows and rows[0][0] is not None else None

    def open(
        self,
        fit_id: str,
        name: str,
        spec_json: str,
        labels: dict[str, str],
        idle_timeout: timedelta,
    ) -> None:
        row = (fit_id, name, spec_json, json.dumps(labels), make_timestamp(ago=-idle_timeout))
        sql = "INSERT INTO fits (id, name, spec, labels, expires_at) VALUES (?, ?, ?, ?, ?)"
        self._query(sql, *row)

    def put_part(
        self, fit_id: str, part_number: int, content: bytes, idle_timeout: timedelta
    ) -> None:
        if part_number in self.get_uncommitted(fit_id).parts:
            prepare_deletion(self._query)
        self._query("DELETE FROM fit_parts WHERE id = ? AND number = ?", fit_id, part_number)
        checksum = hashlib.sha256(content).hexdigest()
        self._query(
            "INSERT INTO fit_parts VALUES (?, ?, ?, ?)", fit_id, part_number, checksum, content
        )
        self._query(
            "UPDATE fits SET expires_at = ? WHERE id = ?", make_timestamp(ago=-idle_timeout), fit_id
        )

    def commit(self, fit_id: str, version: int, reply: WriteReply, idle_timeout: timedelta) -> None:
        prepare_deletion(self._query)
        self._query("UPDATE fit_parts SET content = NULL WHERE id = ?", fit_id)
        sql = "UPDATE fits SET version = ?, status = ?, body = ?, expires_at = ? WHERE id = ?"
        self._query(
            sql, version, reply.status, reply.body, make_timestamp(ago=-idle_timeout), fit_id
        )

    def abandon(self, fit_id: str, is_visible: Callable[[str], bool] = lambda _: True) -> None:
        self.get(fit_id, is_visible)
        prepare_deletion(self._query)
        self._query("DELETE FROM fits WHERE id = ?", fit_id)

    def delete_expired(self) -> None:
        now = make_timestamp()
        if self._query("SELECT 1 FROM fits WHERE expires_at <= ? LIMIT 1", now):
            prepare_deletion(self._query)
            self._query("DELETE FROM fits WHERE expires_at <= ?", now)
