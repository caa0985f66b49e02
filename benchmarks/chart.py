"""A bar chart of medians, with the range of each as a line."""

from xml.sax.saxutils import escape

_LEFT, _SPAN, _ROW = 150, 440, 30


def bar_chart(path, title, times, highlighted):
    scale = _SPAN / max(max(each) for each in times.values())
    height = 50 + _ROW * len(times)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="660" height="{height}" style="font: 14px sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="22" font-weight="bold">{escape(title)}</text>',
    ]
    for index, (name, each) in enumerate(sorted(times.items(), key=lambda item: item[1].median)):
        y, colour = 40 + _ROW * index, "#1f77b4" if name == highlighted else "#b8b8b8"
        low, high = (_LEFT + seconds * scale for seconds in (min(each), max(each)))
        parts += [
            f'<text x="{_LEFT - 8}" y="{y + 15}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{each.median * scale:.0f}" height="20" fill="{colour}"/>',
            f'<path d="M{low:.0f} {y + 10}H{high:.0f}" stroke="black"/>',
            f'<text x="{high + 6:.0f}" y="{y + 15}">{each.median * 1e3:.0f}</text>',
        ]
    path.write_text("\n".join([*parts, "</svg>\n"]))
