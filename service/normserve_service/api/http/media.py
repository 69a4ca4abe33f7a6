"""Content negotiation: Content-Type, Accept and Accept-Encoding (RFC 9110, section 12)."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from normserve.errors import InvalidSpec, NotAcceptable, UnsupportedFormat
from normserve.io.codecs import CODECS, MEDIA_TYPES
from normserve.io.codecs.base import Codec
from normserve.utils.cache import memoize
from normserve.utils.messages import format_value


class MediaPreference(NamedTuple):
    """A caller's preference for a media type or an encoding. The greater tuple wins."""

    weight: float
    # 0 for a bare wildcard, 1 for one like text/*, and `EXACT_MATCH` or more for the full name.
    specificity: int


# Every entry is compared with every offer, on the event loop.
_MAX_ACCEPT_ENTRIES = 100
EXACT_MATCH = 2
# A type that no entry matches is acceptable, with the lowest priority.
UNLISTED = MediaPreference(1e-9, 0)


class AcceptHeader:
    """A parsed Accept or Accept-Encoding header."""

    def __init__(self, header: bytes) -> None:
        self._entries = list(
            map(parse_media_type, header.decode("latin-1").split(",")[:_MAX_ACCEPT_ENTRIES])
        )
        self.names = [name for name, _ in self._entries]

    def get_preference(
        self, name: str, parameters: Mapping[str, str] = MappingProxyType({})
    ) -> MediaPreference:
        """Return the preference of the most specific entry that matches `name`.

        An entry with a different value for one of `parameters` does not match.
        """
        specificity = {"*": 0, "*/*": 0, f"{name.partition('/')[0]}/*": 1, name: EXACT_MATCH}
        preferences = [
            MediaPreference(
                _parse_weight(entry_parameters),
                specificity[entry_name] + len(entry_parameters.keys() & parameters.keys()),
            )
            for entry_name, entry_parameters in self._entries
            if entry_name in specificity
            and all(entry_parameters.get(key, value) == value for key, value in parameters.items())
        ]
        return max(
            preferences,
            key=lambda preference: (preference.specificity, preference.weight),
            default=UNLISTED,
        )


def parse_media_type(entry: str) -> tuple[str, dict[str, str]]:
    """Return a media type and its parameters, in lower case."""
    name, *parameters = entry.lower().split(";")
    pairs = (parameter.partition("=") for parameter in parameters)
    return name.strip(), {key.strip(): value.strip(' \t"') for key, _, value in pairs}


def _parse_weight(parameters: dict[str, str]) -> float:
    weight = parameters.get("q", "")
    # Java's HttpURLConnection writes q=.2.
    return float(weight) if re.fullmatch(r"[01](\.[0-9]*)?|\.[0-9]+", weight) else 1.0


# The defaults of HTTP clients. For these, the format is detected from the body.
_GENERIC_MEDIA_TYPES = (
    "",
    "application/octet-stream",
    "binary/octet-stream",
    "application/x-www-form-urlencoded",
    "text/plain",
    "*/*",
)
_CSV = CODECS["csv"]
_HEADER_ROWS = {"present": 1, "absent": "none", None: None}


class Media(NamedTuple):
    codec: Codec
    # The alias that the caller used for the codec's media type.
    media_type: bytes


def get_default_media(codec: Codec) -> Media:
    return Media(codec, codec.media_types[0].encode())


@memoize(2**20)
def parse_content_type(content_type: bytes) -> Media | None:
    """Return the media type and codec of `content_type`, or None if it is generic."""
    name, parameters = parse_media_type(content_type.decode("latin-1"))
    if name in _GENERIC_MEDIA_TYPES:
        return None
    if name == "multipart/form-data":
        raise UnsupportedFormat(
            "Send the file itself as the body, and not in a form. "
            "With curl, use --data-binary @FILE instead of -F."
        )
    if name not in MEDIA_TYPES:
        raise UnsupportedFormat(
            f"Content-Type must be one of {', '.join(MEDIA_TYPES)}, but is {format_value(name)}."
        )
    codec = MEDIA_TYPES[name]
    return Media(_configure_csv_codec(codec, parameters) if codec is _CSV else codec, name.encode())


def _configure_csv_codec(codec: Codec, parameters: dict[str, str]) -> Codec:
    """Return `codec` configured by the `parameters` of text/csv (RFC 4180)."""
    header = parameters.get("header")
    if header not in _HEADER_ROWS:
        raise UnsupportedFormat(
            f"In Content-Type, header must be present or absent, but is {format_value(header)}."
        )
    try:
        return codec.with_options(
            {"header": _HEADER_ROWS[header], "encoding": parameters.get("charset")}
        )
    except InvalidSpec as error:
        raise UnsupportedFormat(f"The charset of Content-Type is not known: {error}") from error


@memoize(2**20)
def negotiate_media(request_media: Media, accept: bytes) -> Media:
    """Return `request_media`, unless `accept` prefers another. A read-only format maps to CSV."""
    if request_media.codec.name not in CODECS:
        request_media = get_default_media(_CSV)
    accepted = AcceptHeader(accept)
    # Among equally preferred offers, the first wins.
    names = *request_media.codec.media_types, *accepted.names, "application/json", *MEDIA_TYPES
    known_media = (Media(MEDIA_TYPES[name], name.encode()) for name in names if name in MEDIA_TYPES)
    offers = [request_media, *(media for media in known_media if media.codec.name in CODECS)]
    preferences = {media: accepted.get_preference(media.media_type.decode()) for media in offers}
    # Rejecting one media type of a codec also rejects its other, unlisted media types.
    rejected_codecs = {
        media.codec.name
        for media, preference in preferences.items()
        if preference == MediaPreference(0, EXACT_MATCH)
    }
    offers = [
        media
        for media, preference in preferences.items()
        if preference.weight
        and (media.codec.name not in rejected_codecs or preference.specificity == EXACT_MATCH)
    ]
    if not offers:
        raise NotAcceptable(f"Accept rejects every encoding. Choose from {', '.join(CODECS)}.")
    return max(offers, key=preferences.__getitem__)


@memoize(2**16)
def negotiate_compression(accept_encoding: bytes) -> bytes | None:
    """Return the Content-Encoding of a tensor reply, or None unless the caller requires one.

    Floats compress poorly, and HTTP libraries offer gzip by default. None offers only deflate, so
    that counts as an explicit request.
    """
    accepted = AcceptHeader(accept_encoding)
    if accepted.get_preference("identity").weight:
        return b"deflate" if accept_encoding == b"deflate" else None
    best = max(("gzip", "deflate"), key=accepted.get_preference)
    return best.encode() if accepted.get_preference(best) > UNLISTED else None
