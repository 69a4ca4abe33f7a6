"""Draws the headline results of docs/performance.md. `python -m benchmarks.chart` saves the SVG."""

import math
import re
from html import escape
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs/performance.md"
CHART = PAGE.with_suffix(".svg")

# From each label in the chart to its workload in the page's tables.
_HEADLINES = {
    "A JSON record over HTTP": "JSON record, one row of 64",
    "A pandas frame": "pandas 200,000x64: apply",
    "A recipe on an array": "Fill, log1p, standardize: apply",
    "A frame with a million groups": "Apply, 1,000,000 groups as text",
    "32 images in process": "32x224x224x3 uint8 to float32 HWC",
    "An image over HTTP": "HTTP, one 224x224x3 image",
    "A binary row over HTTP": "HTTP, one row of 64",
}
_ROW_PATTERN = re.compile(r"^\| ([^|]+) \|[^|]+\| ([^|]+) \|[^|]+\| ([\d.]+)x its speed", re.M)
_WIDTH, _LEFT, _TOP, _ROW_HEIGHT = 900, 400, 62, 22
_TICKS = (0.25, 0.5, 1, 2, 5, 10, 20, 50)
_STYLE = """text { font: 12px system-ui, sans-serif; fill: #1f2430 }
.peer, .note { fill: #667085 } .title { font-size: 15px; font-weight: 600 }
.faster { fill: #2f6fde } .slower { fill: #d9730d } .grid { stroke: #e4e7ec }"""


def draw_chart(page: str) -> str:
    rows = [row for label in _HEADLINES for row in _find_speedups(page, label)]
    bottom = _TOP + _ROW_HEIGHT * len(rows)
    shapes = [
        '<text class="title" x="16" y="24">Times as fast as each peer, on one core</text>',
        '<text class="note" x="16" y="42">Log scale. In orange, normserve is slower.</text>',
    ]
    for tick in _TICKS:
        x = _to_x_coordinate(tick)
        shapes.append(f'<path class="grid" d="M{x} {_TOP - 4}V{bottom}"/>')
        shapes.append(
            f'<text class="note" x="{x}" y="{bottom + 16}" text-anchor="middle">{tick}</text>'
        )
    for number, row in enumerate(rows):
        shapes += _draw_bar(_TOP + number * _ROW_HEIGHT, *row)
    size = f'width="{_WIDTH}" height="{bottom + 30}"'
    head = [f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', f"<style>{_STYLE}</style>"]
    return "\n".join([*head, f'<rect {size} rx="8" fill="#fff"/>', *shapes, "</svg>\n"])


def _find_speedups(page: str, label: str) -> list[tuple[str, str, float]]:
    """Return (label, peer, speedup) for every peer of `label`, including the faster peers."""
    workload = _HEADLINES[label]
    rows = [
        (label, peer, float(speedup))
        for row_workload, peer, speedup in _ROW_PATTERN.findall(page)
        if row_workload == workload
    ]
    if not rows:
        raise LookupError(f"{PAGE.name} has no row for {workload!r}.")
    return rows


def _draw_bar(y: int, workload: str, peer: str, speedup: float) -> list[str]:
    start, end = sorted((_to_x_coordinate(1), _to_x_coordinate(speedup)))
    label = f'{escape(workload)} <tspan class="peer">against {escape(peer)}</tspan>'
    css_class = "faster" if speedup >= 1 else "slower"
    return [
        f'<text x="{_LEFT - 12}" y="{y + 12}" text-anchor="end">{label}</text>',
        f'<rect class="{css_class}" x="{start}" y="{y + 1}" width="{end - start}" height="14"/>',
        f'<text x="{end + 6}" y="{y + 12}">{speedup:.1f}</text>',
    ]


def _to_x_coordinate(speedup: float) -> int:
    share = math.log(speedup / _TICKS[0], _TICKS[-1] / _TICKS[0])
    return round(_LEFT + (_WIDTH - _LEFT - 50) * share)


if __name__ == "__main__":
    CHART.write_text(draw_chart(PAGE.read_text()))
