// Files of labels. A row is {path, label, drawn, fingerprint}; the fingerprint stands for the image's content.
const COLUMNS = ["path", "label", "drawn", "fingerprint"];

function csvText(rows) {
  // The apostrophe keeps a spreadsheet from running a cell as a formula. tcpl takes it off again.
  const cell = text => text && `"${data.formulaStarts.includes(text[0]) ? "'" : ""}${text.replaceAll('"', '""')}"`;
  const lines = [COLUMNS, ...rows.map(row => COLUMNS.map(column => cell(row[column])))];
  return `\ufeff${lines.map(cells => `${cells.join(",")}\r\n`).join("")}`;
}

// The name follows from the contents, so a command that names it cannot read an earlier save.
function nameFor(rows) {
  const count = rows.filter(row => row.label).length;
  return `${data.stem}-${count}-labels-${hashOf(csvText(rows))}.csv`;
}

function download(rows) {
  const href = URL.createObjectURL(new Blob([csvText(rows)], {type: "text/csv"}));
  make("a", {href, download: nameFor(rows)}).click();
}

function cellsOf(text) {
  const separator = text.match(/[,;\t]/)?.[0] ?? ",", lines = [[]];
  const cell = new RegExp(`(?:"((?:[^"]|"")*)"|([^${separator}\\r\\n]*))(${separator}|\\r\\n?|\\n|$)`, "g");
  for (const [, inQuotes, bare, end] of text.matchAll(cell)) {
    const value = inQuotes?.replaceAll('""', '"') ?? bare;
    lines.at(-1).push(value[0] === "'" && data.formulaStarts.includes(value[1]) ? value.slice(1) : value);
    if (end !== separator) lines.push([]);
  }
  return lines;
}

// The labelled rows of a file that a page saved, or that was filled in with a spreadsheet.
async function readRows(file) {
  let text;
  try {
    text = new TextDecoder("utf-8", {fatal: true}).decode(await file.arrayBuffer());
  } catch {
    throw new Error("it is not UTF-8. Save it as “CSV UTF-8”");
  }
  const [header, ...lines] = cellsOf(text), titles = header.map(title => title.trim().toLowerCase());
  if (!titles.includes("path") || !titles.includes("label")) throw new Error("it needs the columns path and label");
  const rows = lines.map(cells => Object.fromEntries(COLUMNS.map(name => [name, cells[titles.indexOf(name)] ?? ""])));
  const labelled = rows.filter(row => row.path && row.label.trim());
  if (!labelled.length) throw new Error("it has no label filled in");
  return labelled;
}
