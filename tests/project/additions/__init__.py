"""A kind, a format and a database that normserve lacks. Each is one file and one entry below."""

from normserve.interop.registry import FORMATS
from normserve.kinds import KINDS
from normserve_service.store import DATABASES
from tests.project.additions.in_memory import InMemory
from tests.project.additions.midrange import Midrange
from tests.project.additions.two_lines import TWO_LINES


def register_additions():
    KINDS["midrange"] = Midrange
    FORMATS["two_lines"] = TWO_LINES
    DATABASES["memory"] = InMemory
