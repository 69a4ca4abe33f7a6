"""`python -m tests.fuzz SECONDS [TARGET ...]` fuzzes each target for that much processor time.

As many run at once as there are cores. An input that breaks one is saved in
`tests/fuzz/findings`, where the tests replay it from then on.
"""

import hashlib
import operator
import os
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from random import Random

import numpy as np

FINDINGS = Path(__file__).with_name("findings")
# In the order of CPython's numbers for them.
_COMPARISONS = (operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge)
# The low bits of the argument of COMPARE_OP are flags.
_COMPARISON_FLAG_BITS = 5


def disable_array_comparison_tracing(atheris):
    """Skip tracing for arrays, because atheris leaks the result of every traced comparison."""
    traced = atheris._trace_cmp

    def compare(left, right, comparison, *location):
        if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
            return _COMPARISONS[comparison >> _COMPARISON_FLAG_BITS](left, right)
        return traced(left, right, comparison, *location)

    atheris._trace_cmp = compare


def run_fuzzer(seconds, name, corpus):
    import atheris

    # numba cannot compile instrumented code. The other kernels are imported later, on first use.
    compiled = ["normserve.engine.kernels.log_formulas"]
    with atheris.instrument_imports(include=["normserve", "normserve_service"], exclude=compiled):
        # These are otherwise imported on first use.
        for module in ("arrow_files", "csv.reader", "csv.writer", "untyped_groups", "workbooks"):
            import_module(f"normserve.io.{module}")
        import_module("normserve.io.codecs.record_tables")
        from tests.fuzz.targets import TARGETS
    from tests.fuzz.mutations import mutate_value

    target, failed_locations, run_count = TARGETS[name], set(), 0
    for number, seed in enumerate(target.seeds()):
        Path(corpus, str(number)).write_bytes(seed)
    warnings.simplefilter("error", RuntimeWarning)
    end = time.process_time() + seconds

    def mutate(data, max_size, seed):
        random = Random(seed)
        mutation = mutate_value(data, random) if random.random() < 0.6 else None
        return (mutation or atheris.Mutate(data, max_size))[:max_size]

    def run(data):
        nonlocal run_count
        if not run_count:
            # Not earlier, because `Fuzz` reinstalls its hooks.
            disable_array_comparison_tracing(atheris)
        run_count += 1
        try:
            target.run(data)
        except Exception as error:
            # Save one input per failing location, and continue.
            frames = traceback.extract_tb(error.__traceback__)
            location = str([frame for frame in frames if "normserve" in frame.filename][-1:])
            if location not in failed_locations:
                failed_locations.add(location)
                (FINDINGS / f"{name}-{hashlib.sha256(data).hexdigest()[:8]}").write_bytes(data)
                traceback.print_exc(file=sys.stdout)
        if time.process_time() > end:
            print(f"{name}: {run_count} inputs, {len(failed_locations)} findings", flush=True)
            os._exit(bool(failed_locations))

    flags = ["-seed=1", "-verbosity=0", "-max_len=16384", f"-artifact_prefix={FINDINGS}/{name}-"]
    flags += ["-timeout=300", "-rss_limit_mb=2048"]
    atheris.Setup([sys.argv[0], corpus, *flags], run, custom_mutator=mutate)
    atheris.Fuzz()


def run_fuzzer_in_subprocess(seconds, name):
    """Return whether the target failed. libFuzzer never returns, so each gets a process."""
    with tempfile.TemporaryDirectory() as corpus:
        env = os.environ | {"FUZZ_CORPUS": corpus}
        command = [sys.executable, "-m", "tests.fuzz", seconds, name]
        child = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
    # If the summary line is missing, the subprocess crashed, and stderr has the cause.
    has_ended = child.stdout.endswith(" findings\n")
    crash_report = "" if has_ended else f"{name} died:\n{child.stderr[-4000:]}"
    print(child.stdout + crash_report, end="", flush=True)
    return bool(child.returncode)


def main(seconds, *names):
    if corpus := os.environ.get("FUZZ_CORPUS"):
        run_fuzzer(float(seconds), *names, corpus)
    from tests.fuzz.targets import TARGETS

    FINDINGS.mkdir(exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failed = list(pool.map(partial(run_fuzzer_in_subprocess, seconds), names or TARGETS))
    sys.exit(any(failed))


if __name__ == "__main__":
    main(*sys.argv[1:])
