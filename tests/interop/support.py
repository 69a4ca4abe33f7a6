import normserve
from tests.support import run_cli


def assert_all_interfaces_read(http, name, directory, content, **options):
    """Return the normalizer in `content`, after checking that PUT and the command line agree."""
    normalizer = normserve.loads(content, **options)
    reply = http.put(f"/{name}", content=content, params=options)
    assert reply.json().get("digest") == normalizer.digest, reply.text
    (directory / "file").write_bytes(content)
    flags = [f"--read={key}={value}" for key, value in options.items()]
    run_cli(directory, "convert", "file", "out.norm", *flags)
    assert normserve.load(directory / "out.norm") == normalizer
    return normalizer
