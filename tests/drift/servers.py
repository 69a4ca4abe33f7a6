"""A server that stores its drift samples without the default delay of two seconds."""

from unittest.mock import patch

from tests.drift.short_rounds import ShortRoundCommand
from tests.support import Server


class ShortRoundServer(Server):
    def __enter__(self):
        with patch("tests.support.ForkedCommand", ShortRoundCommand):
            return super().__enter__()
