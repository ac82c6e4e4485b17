"""The advice as one page, which needs no other file."""

from collections.abc import Iterable, Sequence
from html import escape

from . import wording
from .simulation import Advice, Row

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330 }
body { max-width: 70em; margin: 2em auto; padding: 0 1em }
.cells { display: grid; gap: 1em }
.cells { grid-template-columns: repeat(auto-fill, minmax(min(27em, 100%), 1fr)) }
section { border: 1px solid #d5d9e0; border-radius: 6px; padding: 0 1em .6em }
h3 { margin: .7em 0 .2em }
p { margin: .4em 0; overflow-wrap: anywhere }
.warning { background: #fff4d6; padding: .4em .7em }
svg { width: 100%; font-size: 13px }
rect { fill: #9aa7ba }
.slower rect { fill: #c9553d }
.best rect { fill: #17805a }
.best { font-weight: 600 }
summary { cursor: pointer }
pre { background: #f2f4f7; padding: .5em; font-size: 12px }
pre { white-space: pre-wrap; overflow-wrap: anywhere }
"""
_LINE, _LEFT, _LONGEST = 22, 135, 175


def _chart(cell: Sequence[Row]) -> str:
    most, bars = max(row.microseconds for row in cell) or 1, []
    for place, row in enumerate(cell):
        kind = "best" if row.best else "slower" if row.microseconds > cell[0].microseconds else ""
        length = _LONGEST * row.microseconds / most
        memory = f", +{row.gibibytes:.1f} GiB" if row.spare else ""
        bars.append(
            f'<g class="{kind}" transform="translate(0 {place * _LINE})"><text '
            f'y="15">{row.name}</text>'
            f'<rect x="{_LEFT}" y="3" width="{length:.1f}" height="16"/>'
            f'<text x="{_LEFT + length + 5:.1f}" y="15">{row.microseconds:,.0f} '
            f"µs{memory}</text></g>"
        )
    return f'<svg viewBox="0 0 460 {len(cell) * _LINE}" role="img">{"".join(bars)}</svg>'


def _paragraphs(lines: Iterable[str], kind: str = "") -> str:
    return "".join(f'<p class="{kind}">{escape(line)}</p>' for line in lines)


def _section(cell: Sequence[Row], setting: wording.Setting) -> str:
    commands = "".join(
        f"<details><summary>{engine}</summary><pre>{escape(chr(10).join(lines))}</pre></details>"
        for engine, lines in setting.commands(wording.best_of(cell).choice).items()
    )
    heading = f"<h3>{cell[0].ep_size} ranks, {cell[0].tokens:,} tokens a step</h3>"
    verdict = _paragraphs([wording.verdict(cell)])
    return f"<section>{heading}{_chart(cell)}{verdict}{commands}</section>"


def render(advice: Advice, setting: wording.Setting) -> str:
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>Where to place the experts</title><style>{_STYLE}</style>",
        "<h1>Where to place the experts</h1>",
        _paragraphs(setting.summary()),
        _paragraphs(setting.warnings(), "warning"),
        "<h2>Time a layer</h2>",
        _paragraphs(
            [
                wording.LEFT_OUT,
                "Green is the quickest, and red is slower than doing nothing. Memory is for each "
                "GPU.",
            ]
        ),
        f'<div class="cells">{"".join(_section(cell, setting) for cell in advice.cells())}</div>',
    ]
    if advice.drifts:
        parts += ["<h2>Between the loads</h2>", _paragraphs(map(wording.drift, advice.drifts))]
    return "\n".join([*parts, "</html>\n"])
