"""Combines the routers of all pages."""

from fastapi import APIRouter

from normserve_service.ui import (
    compare_page,
    confirmations,
    drift_panel,
    list_page,
    releases_page,
    sign_in,
    uploads,
    version_page,
)

router = APIRouter()
_NORMALIZER_PAGES = version_page, drift_panel, releases_page, compare_page, confirmations
for module in (list_page, uploads, *_NORMALIZER_PAGES, sign_in):
    router.include_router(module.router)
