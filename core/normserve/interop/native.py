"""The native and spec formats, which load without the importers of other tools' formats."""

from pkgutil import resolve_name

from normserve.interop.base import Format
from normserve.io.codecs.json_text import write_json
from normserve.kinds.registry import from_spec
from normserve.serializer import NativeStrategy, Serializer
from normserve.serializer.container import MAGIC
from normserve.spec.options import flag

# The serializer that `normserve.dumps`, `normserve.loads` and the service use.
SERIALIZER = Serializer(
    [NativeStrategy()],
    plugins=True,
    load_fallbacks=lambda: resolve_name("normserve.interop.nd4j.strategies:STRATEGIES"),
)

NATIVE = Format(
    "native",
    matches_signature=lambda content: MAGIC.startswith(content.head[: len(MAGIC)]),
    read=lambda content: SERIALIZER.loads(content.data, limits=content.limits),
    write=SERIALIZER.dumps,
    write_options={"summary": flag},
    suffix=".norm",
)
SPEC = Format(
    "spec",
    matches_signature=lambda content: content.is_spec,
    read=lambda content: from_spec(content.document),
    write=lambda normalizer: write_json(normalizer.spec),
    media_type="application/json",
    suffix=".json",
)
