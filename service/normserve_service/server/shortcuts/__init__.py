"""All that skips work for speed, and all that touches uvicorn's internals.

`make bench ARGS=shortcuts` shows what each shortcut gives.
"""


def get_http_protocol(*, use_shortcuts: bool) -> str:
    """Return the import path of the connection class, for uvicorn's `http` setting.

    Both classes enforce the limits on connections and decline protocol upgrades.
    """
    if use_shortcuts:
        return f"{__name__}.parser_bypass:BypassingConnection"
    return f"{__name__}.bounds:BoundedConnection"
