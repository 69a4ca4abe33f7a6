from pathlib import Path

import pytest

from tests.fuzz import drift, imports, recipes, tables
from tests.fuzz.targets import TARGETS

pytestmark = pytest.mark.system


FINDINGS = sorted(Path(__file__).with_name("findings").glob("*"))
# These fit, apply or judge each input, which takes too long for all but the seeds.
SLOW = [*recipes.TARGETS, *drift.TARGETS]


@pytest.mark.parametrize("path", FINDINGS, ids=lambda path: path.name)
def test_a_fuzzer_finding_is_read_or_raises_normserve_error(path):
    TARGETS[path.name.partition("-")[0]].run(path.read_bytes())


@pytest.mark.parametrize("name", ["access", *SLOW, *imports.TARGETS, *tables.TARGETS])
def test_no_seed_is_rejected(name):
    for seed in TARGETS[name].seeds():
        TARGETS[name].parse(seed)


@pytest.mark.parametrize("name", [name for name in TARGETS if name not in SLOW])
def test_truncated_and_corrupted_seeds_raise_only_normserve_errors(name):
    for seed in TARGETS[name].seeds():
        for offset in range(0, len(seed), 1 + len(seed) // 60):
            TARGETS[name].run(seed[:offset])
            TARGETS[name].run(seed[:offset] + bytes([seed[offset] ^ 0x55]) + seed[offset + 1 :])
