"""A bar chart that compares two contenders, as SVG."""

from xml.sax.saxutils import escape

_LEFT, _SPAN, _TOP, _ROW, _BAR = 220, 400, 62, 42, 16
_COLOURS = ("#1f77b4", "#a8a8a8")


def paired_bars(path, title, names, rows):
    """Each row is a label, and a number for each of the two names."""
    scale = _SPAN / max(number for _, *numbers in rows for number in numbers)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="690" height="{_TOP + _ROW * len(rows)}" '
        'style="font: 14px sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="22" font-weight="bold">{escape(title)}</text>',
    ]
    for index, (name, colour) in enumerate(zip(names, _COLOURS, strict=True)):
        x = _LEFT + 110 * index
        parts += [
            f'<rect x="{x}" y="35" width="12" height="12" fill="{colour}"/>',
            f'<text x="{x + 18}" y="46">{escape(name)}</text>',
        ]
    for row, (label, *numbers) in enumerate(rows):
        top = _TOP + _ROW * row
        parts.append(f'<text x="{_LEFT - 10}" y="{top + _BAR + 5}" text-anchor="end">{escape(label)}</text>')
        for index, (number, colour) in enumerate(zip(numbers, _COLOURS, strict=True)):
            y, width = top + (_BAR + 1) * index, max(number * scale, 1)
            parts += [
                f'<rect x="{_LEFT}" y="{y}" width="{width:.0f}" height="{_BAR}" fill="{colour}"/>',
                f'<text x="{_LEFT + width + 6:.0f}" y="{y + 13}">{number:,.0f}</text>',
            ]
    path.write_text("\n".join([*parts, "</svg>\n"]))
