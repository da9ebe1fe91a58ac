"""Bar charts side by side, as SVG."""

from __future__ import annotations

from html import escape
from math import log10

LABEL_WIDTH, PANEL_WIDTH, ROW_HEIGHT, TOP_MARGIN = 140, 230, 24, 58
SCALE_MINIMUM = 0.1  # where the logarithmic scale starts


def draw_chart(title: str, panels: dict[str, dict[str, float]]) -> str:
    labels = list(next(iter(panels.values())))
    width, height = LABEL_WIDTH + PANEL_WIDTH * len(panels), TOP_MARGIN + ROW_HEIGHT * len(labels) + 12
    scale = (PANEL_WIDTH - 50) / log10(max(max(bars.values()) for bars in panels.values()) / SCALE_MINIMUM)
    parts = [
        f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',
        _format_text_element(12, 22, f"{title} Logarithmic scale."),
        *(_format_text_element(12, TOP_MARGIN + ROW_HEIGHT * row + 13, label) for row, label in enumerate(labels)),
    ]
    for column, (heading, bars) in enumerate(panels.items()):
        left = LABEL_WIDTH + PANEL_WIDTH * column
        parts.append(_format_text_element(left, TOP_MARGIN - 10, heading, 'font-weight="600"'))
        for row, (label, value) in enumerate(bars.items()):
            top, length = TOP_MARGIN + ROW_HEIGHT * row, scale * log10(value / SCALE_MINIMUM)
            colour = "#0b7285" if label.startswith("tailrace") else "#adb5bd"
            parts.append(f'<rect x="{left}" y="{top}" width="{length:.0f}" height="17" rx="2" fill="{colour}"/>')
            parts.append(
                _format_text_element(left + length + 5, top + 13, f"{value:.2g}" if value < 10 else f"{value:.0f}")
            )
    size = f'viewBox="0 0 {width} {height}" width="{width}" height="{height}"'
    style = 'font-family="sans-serif" font-size="13" fill="#212529"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *parts, "</svg>\n"])


def _format_text_element(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(text)}</text>'
