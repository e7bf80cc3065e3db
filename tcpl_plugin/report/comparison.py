"""A comparison's results as CSV, Markdown, LaTeX and a plot."""

import re
from collections import defaultdict
from pathlib import Path
from statistics import mean, stdev, variance
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from tcpl_plugin.evaluation.validators import TOO_CLOSE
from tcpl_plugin.report.lettering import lettered
from tcpl_plugin.utils.outputs import Output

FILES = RESULTS, MARKDOWN, LATEX, PLOT = "results.csv", "results.md", "results.tex", "results.png"
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": "$<$", ">": "$>$", "→": r"$\rightarrow$", "±": r"$\pm$", "[": "{[}", "*": "{*}"}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}
OTHER_SCORES = {
    "class_accuracy": "Mean of the classes' accuracies, %",
    "macro_f1": "Macro-F1, %",
    "h_score": "H-score, %",
}
LEAST_LEAD = 1
"""Points of measured accuracy."""

Rows = list[dict[str, Any]]


class Table(NamedTuple):
    title: str
    lines: list[list[str]]
    best: set[tuple[int, int]]
    """The line and the column of each column's highest entries."""


def write_comparison(rows: Rows, folder: Path, validator: str, output: Output) -> None:
    """Without target labels, the validator takes the place of accuracy."""
    output.write_csv(folder / RESULTS, list(rows[0]), [list(row.values()) for row in rows])
    if any(row["accuracy"] is not None for row in rows):
        key, title = "accuracy", "Accuracy of the last model, %"
        extras = {"chosen_accuracy": f"Chosen by {validator}", "oracle_accuracy": "Oracle (uses target labels)"}
        tables = [_table(title, rows, key, {name: heading for name, heading in extras.items() if name in rows[0]})]
        for name, other_title in OTHER_SCORES.items():
            if scored := {row["task"] for row in rows if row[name] is not None}:
                tables.append(_table(other_title, [row for row in rows if row["task"] in scored], name, {}))
    else:
        key, title = validator, f"No target labels: the {validator} validator, of which more is better"
        tables = [_table(title, rows, key, {}, digits=3)]
    first, *others = map(_markdown, tables)
    doubt = _doubt(rows, key, LEAST_LEAD if key == "accuracy" else TOO_CLOSE)
    output.write_text(folder / MARKDOWN, "\n".join([first, *doubt, *others]))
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


def _doubt(rows: Rows, key: str, least: float) -> list[str]:
    """A sentence, if the best method leads another by less than `least`, or by less than two standard errors."""
    tasks = _distinct(rows, "task")
    found = {method: values for method in _distinct(rows, "method") if (values := _by_seed(rows, method, tasks, key))}
    ranked = sorted(found, key=lambda method: -mean(found[method]))

    def is_close(method: str) -> bool:
        both = found[ranked[0]], found[method]
        error = sum(variance(values) / len(values) for values in both if len(values) > 1) ** 0.5
        return mean(both[0]) - mean(both[1]) < max(least, 2 * error)

    if close := ", ".join(filter(is_close, ranked[1:])):
        return [_plain(f"The lead of {ranked[0]} is too close to trust. These may be as good: {close}.\n")]
    return []


def _table(title: str, rows: Rows, key: str, extras: dict[str, str], digits: int = 1) -> Table:
    tasks, seeds = _distinct(rows, "task"), _distinct(rows, "seed")

    def entry(values: list[float]) -> str:
        if not values:
            return "-"
        spread = f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
        return f"{mean(values):.{digits}f}{spread}" + f" ({len(values)} of {len(seeds)})" * (len(values) < len(seeds))

    shapes = {row["task"]: row["shape"] for row in rows}
    columns = [(task, [task], key) for task in tasks]
    for shape in _distinct(rows, "shape"):
        if 1 < len(alike := [task for task in tasks if shapes[task] == shape]) < len(tasks):
            columns.append((f"Mean, {shape}", alike, key))
    columns += [("Mean", tasks, key)] * (len(tasks) > 1) + [(heading, tasks, name) for name, heading in extras.items()]
    methods, best = _distinct(rows, "method"), set[tuple[int, int]]()
    found = [[_by_seed(rows, method, over, name) for _, over, name in columns] for method in methods]
    for column, entries in enumerate(zip(*found, strict=True), 1):
        shown = {line: round(mean(values), digits) for line, values in enumerate(entries, 1) if values}
        best |= {(line, column) for line in shown if len(shown) > 1 and shown[line] == max(shown.values())}
    lines = [["Method", *(heading for heading, _, _ in columns), "Seconds"]]
    for method, of_method in zip(methods, found, strict=True):
        seconds = _by_seed(rows, method, tasks, "seconds")
        lines.append([method, *map(entry, of_method), f"{mean(seconds):.0f}" if seconds else "-"])
    return Table(title + f" (mean ± standard deviation over {len(seeds)} seeds)" * (len(seeds) > 1), lines, best)


def _plain(text: str) -> str:
    """As Markdown that shows it as it is."""
    return re.sub(r"([\\|<*`\[&$~]|\b_|_\b)", r"\\\1", text)


def _markdown(table: Table) -> str:
    header, *body = (list(map(_plain, line)) for line in table.lines)
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *body]
    return f"{table.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _latex(table: Table) -> str:
    escapes = str.maketrans(_LATEX)
    cells = [[cell.translate(escapes) for cell in line] for line in table.lines]
    for line, column in table.best:
        cells[line][column] = rf"\textbf{{{cells[line][column]}}}"
    header, *body = (" & ".join(line) + r" \\" for line in cells)
    caption, columns = table.title.translate(escapes), "l" + "r" * (len(table.lines[0]) - 1)
    opening = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}", rf"\begin{{tabular}}{{{columns}}}"]
    ruled = [r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([*opening, *ruled, r"\end{tabular}", r"\end{table}", ""])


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
