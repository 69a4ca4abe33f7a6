"""Paginates long lists."""

from typing import Annotated, Any

from fastapi import Query

from normserve.refs import Ref
from normserve_service.store.reads import ReadTransaction
from normserve_service.store.records import Version

PAGE_ROWS = 50
_MAX_RECENT_VERSIONS = 10

PageNumber = Annotated[int, Query(ge=1, le=10**6)]


def list_nearby_versions(store: ReadTransaction, *displayed: Version) -> list[Version]:
    """Return the latest versions, those `displayed` and their predecessors, and aliased ones."""
    name = displayed[0].name
    numbers = store.list_version_numbers(name)[::-1]
    selected = {
        *numbers[:_MAX_RECENT_VERSIONS],
        *sorted(set(store.get_aliases(name).values()))[-PAGE_ROWS:],
    }
    for record in displayed:
        selected.update([number for number in numbers if number <= record.version][:2])
    return [store.get_version(Ref(name, number)) for number in sorted(selected, reverse=True)]


def paginate(rows: list[Any], page: int) -> dict[str, Any]:
    """Return page number `page` of `rows`, clamped to the last page, with the total counts."""
    page_count = max(1, -(-len(rows) // PAGE_ROWS))
    page = min(page, page_count)
    page_rows = rows[(page - 1) * PAGE_ROWS : page * PAGE_ROWS]
    return {"rows": page_rows, "total": len(rows), "page": page, "pages": page_count}
