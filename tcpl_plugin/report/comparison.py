"""A comparison's results as CSV, Markdown, LaTeX and a plot."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import mean, stdev, variance
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from tcpl_plugin.report.figure import lettered
from tcpl_plugin.utils.outputs import Output

FILES = RESULTS, MARKDOWN, LATEX, PLOT = "results.csv", "results.md", "results.tex", "results.png"
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": "$<$", ">": "$>$", "→": r"$\rightarrow$", "±": r"$\pm$", "[": "{[}", "*": "{*}"}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}
ACCURACY = "Accuracy of the last model, %"
OTHER_SCORES = {
    "class_accuracy": "Mean of the classes' accuracies, %",
    "macro_f1": "Macro-F1, %",
    "h_score": "H-score, %",
}
CHANGED = "Answers that differ from the source-only model's, %"
NO_LABELS = (
    "No target labels, so nothing here says which method is best. Label a random sample of the target, and run the "
    "same command with --test FILE: it scores the finished runs, and trains nothing again.\n"
)
LEAST_LEAD = 1
"""Points of accuracy."""

Rows = list[dict[str, Any]]
Column = tuple[str, Callable[[str], list[float]]]
"""A heading, and a method's value at each seed."""


class Table(NamedTuple):
    title: str
    lines: list[list[str]]
    best: set[tuple[int, int]]
    """The line and the column of each column's highest entries."""
    note: str = ""


def write_comparison(rows: Rows, folder: Path, baseline: str, output: Output) -> None:
    """Write `FILES`. `baseline` is the method against which a table of shapes gives the worst case."""
    output.write_csv(folder / RESULTS, list(rows[0]), [list(row.values()) for row in rows])
    has_labels = any(row["accuracy"] is not None for row in rows)
    if not has_labels:
        tables = [_by_task(CHANGED, rows, "changed_percent")._replace(best=set(), note=NO_LABELS)]
    elif len(_distinct(rows, "reads_class_names")) == 1:
        tables = _scored_tables(rows, baseline, "")
    else:  # class names are knowledge that the other rows lack, so the two kinds are never ranked together
        kinds = {False: "Without class names. ", True: "With class names. "}
        groups = {prefix: [row for row in rows if row["reads_class_names"] == kind] for kind, prefix in kinds.items()}
        tables = [table for prefix, group in groups.items() for table in _scored_tables(group, baseline, prefix)]
    output.write_text(folder / MARKDOWN, "\n".join(map(_markdown, tables)))
    output.write_text(folder / LATEX, "\n".join(map(_latex, tables)))
    figure = _plot(ACCURACY, rows, "accuracy") if has_labels else _plot(CHANGED, rows, "changed_percent")
    with output.writing(folder / PLOT) as partial:
        figure.savefig(partial, dpi=150, bbox_inches="tight")


def _scored_tables(rows: Rows, baseline: str, prefix: str) -> list[Table]:
    tables = [_by_task(prefix + ACCURACY, rows, "accuracy")._replace(note=_doubt(rows))]
    if len(_distinct(rows, "shape")) > 1:
        tables.append(_by_shape(prefix + "Accuracy by shape, %", rows, baseline))
    for key, title in OTHER_SCORES.items():
        scored = {row["task"] for row in rows if row[key] is not None}
        if scored:
            tables.append(_by_task(prefix + title, [row for row in rows if row["task"] in scored], key))
    return tables


def _distinct(rows: Rows, column: str) -> list[Any]:
    return list(dict.fromkeys(row[column] for row in rows))


def _titles(rows: Rows) -> dict[str, str]:
    return {row["method"]: row["title"] for row in rows}


def _by_seed(rows: Rows, method: str, tasks: Sequence[str], key: str) -> list[float]:
    """The mean over `tasks` for each seed that has them all."""
    found = defaultdict(list)
    for row in rows:
        if row["method"] == method and row["task"] in tasks and row.get(key) is not None:
            found[row["seed"]].append(row[key])
    return [mean(values) for values in found.values() if len(values) == len(tasks)]


def _doubt(rows: Rows) -> str:
    """A sentence, if the best method's lead is within a point, the noise of the seeds, or that of a few labels."""
    tasks, titles = _distinct(rows, "task"), _titles(rows)
    found = {method: values for method in titles if (values := _by_seed(rows, method, tasks, "accuracy"))}
    ranked = sorted(found, key=lambda method: -mean(found[method]))
    by_task = {row["task"]: row["sampling_error"] or 0 for row in rows if row["accuracy"] is not None}
    of_labels = sum(error**2 for error in by_task.values()) ** 0.5 / len(tasks)

    def is_close(method: str) -> bool:
        both = found[ranked[0]], found[method]
        of_seeds = sum(variance(values) / len(values) for values in both if len(values) > 1) ** 0.5
        return mean(both[0]) - mean(both[1]) < max(LEAST_LEAD, 2 * of_seeds, 2 * of_labels)

    close = "; ".join(titles[method] for method in ranked[1:] if is_close(method))
    return close and f"The lead of {titles[ranked[0]]} is too close to trust. These may be as good: {close}.\n"


def _column(heading: str, rows: Rows, tasks: Sequence[str], key: str) -> Column:
    return heading, lambda method: _by_seed(rows, method, tasks, key)


def _by_task(title: str, rows: Rows, key: str) -> Table:
    tasks = _distinct(rows, "task")
    columns = [_column(task, rows, [task], key) for task in tasks]
    if len(tasks) > 1:
        columns.append(_column("Mean", rows, tasks, key))
    table = _table(title, rows, columns)
    for heading, name in {"Steps": "steps", "Seconds": "seconds"}.items():
        table.lines[0].append(heading)
        for line, method in zip(table.lines[1:], _titles(rows), strict=True):
            values = [row[name] for row in rows if row["method"] == method and row[name] is not None]
            ends = sorted({min(values), max(values)}) if values and name == "steps" else values and [mean(values)]
            line.append(" to ".join(f"{value:,.0f}" for value in ends) or "-")
    return table


def _by_shape(title: str, rows: Rows, baseline: str) -> Table:
    shapes = {row["task"]: row["shape"] for row in rows}
    groups = {shape: [task for task in shapes if shapes[task] == shape] for shape in shapes.values()}
    groups["Mean"] = list(shapes)
    table = _table(title, rows, [_column(heading, rows, tasks, "accuracy") for heading, tasks in groups.items()])
    scored = [row for row in rows if row["accuracy"] is not None]
    base = {(row["task"], row["seed"]): row["accuracy"] for row in scored if row["method"] == baseline}
    if base:
        table.lines[0].append("Worst, against source only")
        for line, method in zip(table.lines[1:], _titles(rows), strict=True):
            own = {(row["task"], row["seed"]): row["accuracy"] for row in scored if row["method"] == method}
            gains = [own[cell] - base[cell] for cell in own.keys() & base.keys()]
            line.append(f"{min(gains):+.1f}" if gains else "-")
    return table


def _table(title: str, rows: Rows, columns: list[Column]) -> Table:
    seeds = len(_distinct(rows, "seed"))
    titles = _titles(rows)
    best = set[tuple[int, int]]()

    def entry(values: list[float]) -> str:
        if not values:
            return "-"
        spread = f" ± {stdev(values):.1f}" if len(values) > 1 else ""
        return f"{mean(values):.1f}{spread}" + (f" ({len(values)} of {seeds})" if len(values) < seeds else "")

    found = [[values(method) for _, values in columns] for method in titles]
    for column, entries in enumerate(zip(*found, strict=True), 1):
        shown = {line: round(mean(values), 1) for line, values in enumerate(entries, 1) if values}
        best |= {(line, column) for line in shown if len(shown) > 1 and shown[line] == max(shown.values())}
    lines = [["Method", *(heading for heading, _ in columns)]]
    lines += [[name, *map(entry, entries)] for name, entries in zip(titles.values(), found, strict=True)]
    spread = f" (mean ± standard deviation over {seeds} seeds)" if seeds > 1 else ""
    return Table(f"{title}{spread}. Backbone: {'; '.join(_distinct(rows, 'backbone'))}", lines, best)


def _plain(text: str) -> str:
    """As Markdown that shows it as it is."""
    return re.sub(r"([\\|<*`\[&$~]|\b_|_\b)", r"\\\1", text)


def _markdown(table: Table) -> str:
    header, *body = (list(map(_plain, line)) for line in table.lines)
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *body]
    note = table.note and f"\n{_plain(table.note)}"
    return f"{_plain(table.title)}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines) + note


def _latex(table: Table) -> str:
    escapes = str.maketrans(_LATEX)
    cells = [[cell.translate(escapes) for cell in line] for line in table.lines]
    for line, column in table.best:
        cells[line][column] = rf"\textbf{{{cells[line][column]}}}"
    header, *body = (" & ".join(line) + r" \\" for line in cells)
    caption = table.title.translate(escapes)
    columns = "l" + "r" * (len(table.lines[0]) - 1)
    opening = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}", rf"\begin{{tabular}}{{{columns}}}"]
    ruled = [r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([*opening, *ruled, r"\end{tabular}", r"\end{table}", ""])


def _plot(title: str, rows: Rows, key: str) -> Figure:
    tasks, titles = _distinct(rows, "task"), _titles(rows)
    size = 5.5 + 0.07 * max(map(len, titles.values())), 1.2 + 0.35 * len(titles)
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    for position, method in enumerate(titles):
        values = _by_seed(rows, method, tasks, key)
        if values:
            axes.plot(values, [position] * len(values), "|", color="#586274", markersize=10)
            axes.plot(mean(values), position, "o", color="C0")
            axes.annotate(f"{mean(values):.1f}", (max(values), position), (7, -3), textcoords="offset points")
    labels, lettering = lettered(list(titles.values()))
    axes.set_yticks(range(len(titles)), labels, **lettering)
    axes.set(ylim=(len(titles) - 0.5, -0.5), xlabel=f"{title}\n(dot: mean of all tasks and seeds; tick: one seed)")
    axes.margins(x=0.12)
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return figure
