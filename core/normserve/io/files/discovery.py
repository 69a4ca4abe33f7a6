"""Expands paths, globs and directories into the list of data files."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from normserve.errors import InvalidData
from normserve.io.codecs import unsupported_formats
from normserve.io.codecs.images import is_image
from normserve.utils.files import StrPath
from normserve.utils.messages import format_value

_TABLE_SUFFIXES = (".csv", ".tsv", ".gz", ".parquet", ".arrow", ".arrows", ".feather", ".xlsx")
_ARRAY_SUFFIXES = (".npy", ".npz", ".msgpack")
# A directory yields the files of the first of these groups that it contains.
_SUFFIX_GROUPS = (
    (*_TABLE_SUFFIXES, ".jsonl", ".ndjson", *_ARRAY_SUFFIXES),
    # Next to other data, these are more likely model weights or metadata.
    (".safetensors",),
    # Opening one of these raises an error that names a library for it.
    unsupported_formats.UNSUPPORTED_SUFFIXES,
    (".json",),
)
# The prefixes that pyarrow ignores in a directory, and that of an open workbook's lock file.
_IGNORED_PREFIXES = ("_", ".", "~$")


def find_files(patterns: Iterable[StrPath], *, expects_images: bool = False) -> list[Path]:
    """List the files that `patterns` match: paths, globs and directories.

    With `expects_images`, tables next to images are treated as annotations and ignored.
    """
    paths: list[Path] = []
    for pattern in map(str, patterns):
        path = Path(pattern)
        is_file = path.exists() and not path.is_dir()
        files = [path] if is_file else _expand_pattern(pattern, expects_images)
        if not files:
            raise InvalidData(f"There is no data file at {format_value(pattern)}.")
        paths += files
    return list(dict.fromkeys(paths))


def _expand_pattern(pattern: str, expects_images: bool) -> list[Path]:
    """List the files of a directory or glob. Reject tables with a transaction log."""
    matches = [Path(pattern)] if Path(pattern).exists() else _match_glob(pattern)
    files = [
        file
        for match in matches
        for file in (_list_directory(match) if match.is_dir() else [match])
    ]
    files = _choose_images_or_data(files, pattern, expects_images)
    parents = {file.parent for file in files if file.suffix.lower() == ".parquet"}
    for directory in {
        ancestor for parent in parents for ancestor in (parent.resolve() / "_").parents
    }:
        unsupported_formats.reject_transactional_table(directory)
    return files


def _match_glob(pattern: str) -> list[Path]:
    def count_ignored_parts(path: Path) -> int:
        return sum(part.startswith(_IGNORED_PREFIXES) for part in path.parts)

    # A name that starts with _ in the pattern itself is not ignored.
    explicit_count = count_ignored_parts(Path(pattern))
    # Unlike Path.glob, this takes absolute patterns.
    matches = map(Path, sorted(glob.iglob(pattern, recursive=True)))  # noqa: PTH207
    return [match for match in matches if count_ignored_parts(match) <= explicit_count]


def _list_directory(directory: Path) -> list[Path]:
    """List the images and data files below `directory`, following symbolic links."""
    files = []
    visited = set()
    for parent, subdirectories, names in os.walk(directory, onerror=_raise_error, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        unsupported_formats.reject_zarr_store(Path(parent))
        subdirectories[:] = sorted(
            name for name in subdirectories if not name.startswith(_IGNORED_PREFIXES)
        )
        files += [Path(parent, name) for name in names if not name.startswith(_IGNORED_PREFIXES)]
    files = sorted(filter(Path.is_file, files))
    groups = ([file for file in files if file.suffix.lower() in group] for group in _SUFFIX_GROUPS)
    return [*filter(is_image, files), *next(filter(None, groups), [])]


def _raise_error(error: OSError) -> None:
    """Keep `os.walk` from skipping a directory that it cannot read."""
    raise error


def _choose_images_or_data(files: list[Path], pattern: str, expects_images: bool) -> list[Path]:
    """Return the images or the other files, or raise `InvalidData` if either could be meant."""
    images = [file for file in files if is_image(file)]
    data_files = [file for file in files if not is_image(file)]
    if not images or not data_files:
        return files
    if expects_images:
        # Small arrays are labels. Large ones may be the pixels, with the images as previews.
        data_files = [file for file in data_files if file.suffix.lower() in _ARRAY_SUFFIXES]
        if _sum_sizes(data_files) <= _sum_sizes(images):
            return images
    root = Path(os.path.commonpath([file.parent for file in files]))
    globs = [str(root / "**" / f"*{group[0].suffix}") for group in (data_files, images)]
    raise InvalidData(
        f"{format_value(pattern)} has both data files, such as "
        f"{format_value(data_files[0].name)}, and images, such as {format_value(images[0].name)}. "
        f"Choose with a glob: {globs[0]!r} or {globs[1]!r}."
    )


def _sum_sizes(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)
