// Class names, read as data/tables.py and data/classes.py read them, so that the command takes all that a page saves.
// A class this close to what was typed is offered. From `data.typoCloseness` on, no new class may have that name.
const OFFERED_CLOSENESS = 0.75;
const SEPARATORS = /(?<=\P{Nd})[\s_-]+(?=[\p{L}\p{N}_])|(?<=[\p{L}\p{N}_])[\s_-]+(?=[\p{L}_])/gu;

const caseless = name => name.toUpperCase().toLowerCase();
const letters = name => caseless(name.normalize("NFKC").replace(/\.$/, "").replace(SEPARATORS, "").trim());
const isPartOf = (typed, name) => letters(name).includes(letters(typed));
const isNumber = name => /^[+-]?\d{1,15}(\.\d+)?(E[+-]\d\d)?$/.test(name);
const isNewClass = name => Boolean(name) && name !== data.unknown && !data.classes.includes(name);
const classNames = () => [...new Set([...data.classes, data.unknown, ...[...labels.values()].map(row => row.label).sort()])];

// The class that a name means: it may differ in case or spacing, or be a number that a spreadsheet has rewritten.
function classCalled(name) {
  const names = classNames();
  if (names.includes(name)) return name;
  if (isNumber(name)) return names.find(other => isNumber(other) && Number(other) === Number(name));
  return names.find(other => letters(other) === letters(name));
}

// How many letters match, as Python's difflib counts: the longest common run, and then those on each side of it.
function matching(first, second) {
  let best = {i: 0, j: 0, size: 0};
  for (let i = 0; i < first.length; i++) {
    for (let j = 0; j < second.length; j++) {
      let size = 0;
      while (i + size < first.length && first[i + size] === second[j + size]) size++;
      if (size > best.size) best = {i, j, size};
    }
  }
  const {i, j, size} = best;
  if (!size) return 0;
  return matching(first.slice(0, i), second.slice(0, j)) + size + matching(first.slice(i + size), second.slice(j + size));
}

// Those of `names` that `typed` may be a typo of, the closest first. defect_04 is none of defect_03.
function nearMatches(typed, names, least) {
  const word = [...caseless(typed)];
  const scored = names.filter(name => !/\p{Nd}/u.test(name)).map(name => {
    const other = [...caseless(name)];
    return {name, closeness: 2 * matching(other, word) / (other.length + word.length)};
  });
  return scored.filter(match => match.closeness >= least).sort((a, b) => b.closeness - a.closeness).map(match => match.name);
}

// The classes that part of a name fits, the best first; or else its near matches.
function classesLike(typed) {
  const part = letters(typed);
  const names = classNames();
  const fitting = test => names.filter(name => test(letters(name)));
  const found = [classCalled(typed), ...fitting(name => name.startsWith(part)), ...fitting(name => name.includes(part))];
  const classes = [...new Set(found.filter(Boolean))];
  return classes.length || whyNoClass(typed) ? classes : nearMatches(typed, names, OFFERED_CLOSENESS);
}

function meansNoLabel(name) {
  const bare = caseless(name).replace(/[^\p{L}\p{N}]/gu, "");
  return data.gaps.includes(name) || /^-1(\.0)?$/.test(name) || /^(un|no|not|notyet)label(s|l?ed)?$/.test(bare);
}

// Why the command would not read this name as one class, or nothing.
function whyNoClass(name) {
  const parts = name.split(/\s*[,;]\s*/);
  if (meansNoLabel(name)) return `“${name}” means no label.`;
  if (/\||^[[{]/.test(name) || (parts.length > 1 && parts.every(classCalled))) return `“${name}” reads as a list of classes. Give one.`;
  if (/[\x00-\x1f]/.test(name)) return `“${name}” holds a tab or a line break.`;
  if (isNumber(name) && !data.classes.every(isNumber)) return `“${name}” reads as a class's number. Give a name.`;
  return "";
}

// Why the command would not take this name for a new class, or nothing.
function objectionTo(name) {
  if (!isNewClass(name)) return "";
  const [meant] = nearMatches(name, data.classes, data.typoCloseness);
  return whyNoClass(name) || (meant ? `“${name}” looks like a typo of ${meant}. A new class needs a less similar name.` : "");
}

const confirmNewClass = name => confirm(`The model has no class “${name}”. Add it as a new class?`);
