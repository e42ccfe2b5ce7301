"""The sweep's ratios as an SVG: a line for each kind of call, a dot for each case."""

import math
from collections import defaultdict
from html import escape

WIDTH, LEFT, RIGHT, TOP, LINE, BOTTOM = 720, 150, 20, 14, 22, 44
INK, GRID = "#333", "#ddd"
# From which ratio each colour is used.
COLOURS = {2: "#1a7f64", 1: "#c98a00", 0: "#c62828"}
TICKS = 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000
GROUPS = {
    "apply": "leaves and paths",
    "path": "leaves and paths",
    "shap": "SHAP",
    "interactions": "SHAP",
    "background": "SHAP",
    "permutation": "other inspection",
    "importances": "other inspection",
    "text": "other inspection",
    "bias-variance": "other inspection",
}
FEW_ROWS = 200


def group_of(case):
    setup, call = case.split("/")
    name, _, n_rows = call.partition(":")
    if name == "fit":
        return {"boost": "fit, boosting", "stack": "fit, stacking"}.get(
            setup.split("-")[0], "fit, other ensembles"
        )
    if name == "predict":
        return f"predict, {'up to' if int(n_rows) <= FEW_ROWS else 'over'} {FEW_ROWS} rows"
    return GROUPS.get(name, name)


def chart(results):
    groups = defaultdict(list)
    for result in results:
        groups[group_of(result.case)].append(result)
    ratios = [result.ratio for result in results]
    low, high = min(*ratios, 0.5) / 1.2, max(*ratios, 2) * 1.2
    floor = TOP + LINE * len(groups)

    def x(ratio):
        return round(LEFT + (WIDTH - LEFT - RIGHT) * math.log(ratio / low, high / low), 1)

    def text(left, top, anchor, words):
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}">{escape(words)}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {floor + BOTTOM}" '
        f'font-family="sans-serif" font-size="12" fill="{INK}">',
        '<rect width="100%" height="100%" fill="#fff"/>',
    ]
    for tick in (tick for tick in TICKS if low < tick < high):
        parts.append(f'<path d="M{x(tick)} {TOP}V{floor}" stroke="{INK if tick == 1 else GRID}"/>')
        parts.append(text(x(tick), floor + 16, "middle", f"{tick:g}x"))
    for line, name in enumerate(sorted(groups, key=str.lower)):
        y = TOP + LINE * line + LINE // 2
        parts.append(text(LEFT - 8, y + 4, "end", name))
        for result in groups[name]:
            colour = next(colour for least, colour in COLOURS.items() if result.ratio >= least)
            title = escape(f"{result.case}: {result.ratio:.2f}x {result.peer}")
            parts.append(
                f'<circle cx="{x(result.ratio)}" cy="{y}" r="5" fill="{colour}" opacity=".75">'
                f"<title>{title}</title></circle>"
            )
    caption = "The fastest peer's time over gpuensemble's. Left of 1x, the peer wins."
    parts.append(text((LEFT + WIDTH - RIGHT) // 2, floor + 35, "middle", caption))
    return "\n".join([*parts, "</svg>\n"])
