"""A comparison's results as CSV, Markdown, LaTeX and a plot."""

import re
from collections import defaultdict
from pathlib import Path
from statistics import mean, stdev
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from tcpl_plugin.outputs import Output
from tcpl_plugin.report.lettering import lettered

FILES = RESULTS, MARKDOWN, LATEX, PLOT = "results.csv", "results.md", "results.tex", "results.png"
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": "$<$", ">": "$>$", "→": r"$\rightarrow$", "±": r"$\pm$", "[": "{[}", "*": "{*}"}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}

Rows = list[dict[str, Any]]


class Table(NamedTuple):
    title: str
    lines: list[list[str]]


def write_comparison(rows: Rows, folder: Path, validator: str, output: Output) -> None:
    """Without target labels, the validator takes the place of accuracy."""
    output.write_csv(folder / RESULTS, list(rows[0]), [list(row.values()) for row in rows])
    if any(row["accuracy"] is not None for row in rows):
        key, title = "accuracy", "Accuracy of the last model, %"
        extras = {"chosen_accuracy": f"Chosen by {validator}", "oracle_accuracy": "Oracle (uses target labels)"}
        tables = [
            _table(title, rows, key, {name: heading for name, heading in extras.items() if name in rows[0]}),
            _table("Mean of the classes' accuracies, %", rows, "class_accuracy", {}),
        ]
    else:
        key, title = validator, f"No target labels: the {validator} validator, of which more is better"
        tables = [_table(title, rows, key, {}, digits=3)]
    output.write_text(folder / MARKDOWN, "\n".join(map(_markdown, tables)))
    output.write_text(folder / LATEX, "\n".join(map(_latex, tables)))
    with output.writing(folder / PLOT) as partial:
        _plot(title, rows, key).savefig(partial, dpi=150)


def _distinct(rows: Rows, column: str) -> list[Any]:
    return list(dict.fromkeys(row[column] for row in rows))


def _by_seed(rows: Rows, method: str, tasks: list[str], key: str) -> list[float]:
    """The mean over `tasks` for each seed that has them all."""
    found = defaultdict(list)
    for row in rows:
        if row["method"] == method and row["task"] in tasks and row[key] is not None:
            found[row["seed"]].append(row[key])
    return [mean(values) for values in found.values() if len(values) == len(tasks)]


def _table(title: str, rows: Rows, key: str, extras: dict[str, str], digits: int = 1) -> Table:
    tasks, seeds = _distinct(rows, "task"), _distinct(rows, "seed")

    def entry(values: list[float]) -> str:
        if not values:
            return "-"
        spread = f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
        return f"{mean(values):.{digits}f}{spread}" + f" ({len(values)} of {len(seeds)})" * (len(values) < len(seeds))

    columns = [(task, [task], key) for task in tasks] + [("Mean", tasks, key)] * (len(tasks) > 1)
    columns += [(heading, tasks, name) for name, heading in extras.items()]
    lines = [["Method", *(heading for heading, _, _ in columns), "Seconds"]]
    for method in _distinct(rows, "method"):
        seconds = _by_seed(rows, method, tasks, "seconds")
        entries = [entry(_by_seed(rows, method, over, name)) for _, over, name in columns]
        lines.append([method, *entries, f"{mean(seconds):.0f}" if seconds else "-"])
    return Table(title + f" (mean ± standard deviation over {len(seeds)} seeds)" * (len(seeds) > 1), lines)


def _markdown(table: Table) -> str:
    header, *body = ([re.sub(r"([\\|<*`\[&$~]|\b_|_\b)", r"\\\1", cell) for cell in line] for line in table.lines)
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *body]
    return f"{table.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _latex(table: Table) -> str:
    escapes = str.maketrans(_LATEX)
    header, *body = (" & ".join(cell.translate(escapes) for cell in line) + r" \\" for line in table.lines)
    caption, columns = table.title.translate(escapes), "l" + "r" * (len(table.lines[0]) - 1)
    opening = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}", rf"\begin{{tabular}}{{{columns}}}"]
    return "\n".join([*opening, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}", r"\end{table}", ""])


def _plot(title: str, rows: Rows, key: str) -> Figure:
    tasks, methods = _distinct(rows, "task"), _distinct(rows, "method")
    figure = Figure(figsize=(5.5 + 0.07 * max(map(len, methods)), 1.2 + 0.35 * len(methods)), layout="constrained")
    axes = figure.subplots()
    for position, method in enumerate(methods):
        if values := _by_seed(rows, method, tasks, key):
            axes.plot(values, [position] * len(values), "|", color="#586274", markersize=10)
            axes.plot(mean(values), position, "o", color="C0")
            axes.annotate(f"{mean(values):.3g}", (max(values), position), (7, -3), textcoords="offset points")
    labels, lettering = lettered(methods)
    axes.set_yticks(range(len(methods)), labels, **lettering)
    axes.set(ylim=(len(methods) - 0.5, -0.5), xlabel=f"{title}\n(dot: mean of all tasks and seeds; tick: one seed)")
    axes.margins(x=0.12)
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return figure
