"""The store's interface: snapshot reads and transactional writes."""

import logging
from collections.abc import Callable
from time import sleep

from normserve.errors import Unavailable
from normserve_service.store.database import Database, DiskFullError, SupportsSingleRead
from normserve_service.store.drift_tables import DriftTimelineTable
from normserve_service.store.migrations import migrate
from normserve_service.store.reads import ReadTransaction
from normserve_service.store.records import IdempotencyKey, WriteReply
from normserve_service.store.replies import ReplyTable
from normserve_service.store.revisions import (
    advance_revision,
    get_lease_wait_seconds,
    read_revision,
    set_lease,
    shorten_wait,
)
from normserve_service.store.sessions import EndedSessionTable
from normserve_service.store.writes import WriteTransaction

logger = logging.getLogger(__name__)


class Store:
    """Reads and writes a database in transactions. Calls are blocking and thread-safe."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._is_open = False
        # How long to wait after a write, until no worker can serve the previous state.
        self.wait_seconds = 0.0

    def open(self, lease_ms: int | None = None) -> int:
        """Create or migrate the store, and return its revision number.

        `lease_ms`, if set, becomes the lease of every replica. Until this has succeeded, reads and
        writes raise `Unavailable`.
        """
        migrate(self.database)
        with self.database.begin_read() as query:
            revision = read_revision(query)
        if lease_ms is not None and (revision.lease_ms, revision.wait_ms) != (lease_ms, lease_ms):
            logger.warning("The lease of every replica is now %s ms.", lease_ms)
            with self.database.begin_write() as query:
                revision = set_lease(query, lease_ms)
            if revision.wait_ms > lease_ms:
                sleep(get_lease_wait_seconds(revision.wait_ms))
                with self.database.begin_write() as query:
                    shorten_wait(query, revision)
        self._is_open = True
        return revision.number

    def read[Result](self, callback: Callable[[ReadTransaction], Result]) -> Result:
        with self._get_open_database().begin_read() as query:
            return callback(ReadTransaction(query))

    def read_single[Result](self, callback: Callable[[ReadTransaction], Result]) -> Result:
        """Run `callback` with one round trip per query. Two queries may see different snapshots."""
        database = self._get_open_database()
        if not isinstance(database, SupportsSingleRead):
            return self.read(callback)
        return callback(ReadTransaction(database.read_single))

    def write(
        self,
        callback: Callable[[WriteTransaction], WriteReply],
        idempotency: IdempotencyKey | None = None,
        actor: str | None = None,
    ) -> WriteReply:
        """Run `callback` in a transaction, or return the reply stored for `idempotency`.

        Idempotency keys are separate for each `actor`.
        """
        try:
            return self._write(callback, idempotency, actor)
        except DiskFullError:  # The write may fit now that space has been reclaimed.
            return self._write(callback, idempotency, actor)

    def _write(
        self,
        callback: Callable[[WriteTransaction], WriteReply],
        idempotency: IdempotencyKey | None,
        actor: str | None,
    ) -> WriteReply:
        with self._get_open_database().begin_write() as query:
            self.wait_seconds = get_lease_wait_seconds(read_revision(query).wait_ms)
            replies = ReplyTable(query, actor)
            replies.delete_expired()
            if idempotency is not None and (stored_reply := replies.get(idempotency)):
                return stored_reply
            transaction = WriteTransaction(query, actor)
            advance_revision(query)
            transaction.fits.delete_expired()
            reply = callback(transaction)
            if idempotency is not None:
                replies.put(idempotency, reply)
            return reply

    def write_drift(self, callback: Callable[[DriftTimelineTable], None]) -> None:
        """Run `callback` on the drift table.

        No cache depends on it, so the revision is unchanged.
        """
        with self._get_open_database().begin_write() as query:
            callback(DriftTimelineTable(query))

    def end_session(self, session_id: str, expires_at: int) -> None:
        """Record a sign-out. No cache depends on it, so the revision is unchanged."""
        with self._get_open_database().begin_write() as query:
            EndedSessionTable(query).add(session_id, expires_at)

    def close(self) -> None:
        self.database.close()

    def _get_open_database(self) -> Database:
        if not self._is_open:
            raise Unavailable("This replica has not connected to its store yet.")
        return self.database
