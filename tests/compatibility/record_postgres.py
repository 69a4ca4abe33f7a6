"""`python -m tests.compatibility.record_postgres DIRECTORY` dumps this release's PostgreSQL store.

Run it into a new directory whenever the schema changes. Old directories never change.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.compatibility.record import ROWS, fill_store, open_named_client, record_release
from tests.postgres import Postgres
from tests.support import wait_until

# So that the open fit and the samples for drift have not expired when a test reads them.
NO_EXPIRY_FLAGS = ("--fit-idle-seconds", "1000000000", "--drift-retention-seconds", "1000000000")
ALL_TIME = "11000d"


def main(directory):
    (directory := Path(directory)).mkdir()
    with Postgres() as postgres, TemporaryDirectory() as temporary_directory:
        location = postgres.create_database()
        with open_named_client(
            Path(temporary_directory), "--store", location, *NO_EXPIRY_FLAGS
        ) as client:
            record_release(client, directory)
            recorded = {"normalizers": fill_store(client)}
            recorded["history"] = client.alias_history("robust", "prod")
            recorded["open_fit"] = client.open_fit("parts", kind="robust")
            client.put_part(recorded["open_fit"], 1, ROWS[:20])
            client.apply("standardize", ROWS[:20])
            wait_until(lambda: client.drift("standardize")["features"][0]["sample_size"])
            recorded["drift"] = client.drift("standardize", window=ALL_TIME)
        (directory / "store.sql").write_text(postgres.dump(location))
    (directory / "stored.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
