"""The `normserve` command without the shortcut named by `DISABLED_SHORTCUT`."""

import os

from normserve_service.cli import main
from normserve_service.server.shortcuts import (
    direct_replies,
    known_heads,
    reply_templates,
    write_batching,
)


def _do_nothing(*_: object) -> None:
    return None


if __name__ == "__main__":
    owner, name, value = {
        "parser bypass": (known_heads.KnownHeads, "learn", _do_nothing),
        "write batching": (
            write_batching.BatchingTransport,
            "write",
            lambda self, chunk: self._transport.write(chunk),
        ),
        "binary templates": (reply_templates.BinaryTemplate, "of", _do_nothing),
        "infer templates": (direct_replies, "usual_infer", _do_nothing),
    }[os.environ["DISABLED_SHORTCUT"]]
    setattr(owner, name, value)
    main()
