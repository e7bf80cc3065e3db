// A card shows one image, the model's answer and its evidence. `data` is what report/cases.py makes.
const percent = share => `${Math.round(100 * share)}%`;
const shortName = path => path.split(/[\\/]/).slice(-2).join("/");
const wasChanged = item => item.before !== null && item.before !== item.label;
const tag = (text, kind = "") => make("span", {className: `tag ${kind}`}, text);
const quiet = (...text) => make("p", {className: "quiet"}, ...text);
const termsOf = rows => rows.map(([unit, similarity, weight, region, map]) =>
  ({unit: data.units[unit], similarity, weight, region, map, amount: similarity * weight}));

function place([left, top, right, bottom]) {
  return `left:${100 * left}%;top:${100 * top}%;width:${100 * (right - left)}%;height:${100 * (bottom - top)}%`;
}

function box(region, number) {
  const numeral = number && make("span", {className: "number"}, `${number}`);
  return region && make("span", {className: `box n${number}`, style: place(region)}, numeral);
}

function picture(position, alt, ...overlays) {
  const [src, aspect] = data.pictures[position];
  const frame = make("span", {className: "frame", style: `--aspect:${aspect}`}, make("img", {src, alt}), ...overlays);
  return make("button", {className: "square", title: alt}, frame);
}

// Shows the region alone until it is enlarged.
function patch(position, region, number) {
  const node = picture(position, "Another image that matches this evidence. It had no part in the answer.", box(region, number));
  if (!region) return node;
  const [left, top, right, bottom] = region, aspect = data.pictures[position][1];
  const side = Math.min((right - left) * Math.min(1, aspect), (bottom - top) * Math.min(1, 1 / aspect));
  node.classList.add("cropped");
  node.style.setProperty("--crop", `scale(${1 / side}) translate(${50 - 50 * (left + right)}%, ${50 - 50 * (top + bottom)}%)`);
  return node;
}

function heat(rows, seen) {
  const canvas = make("canvas", {width: rows[0].length, height: rows.length}), pen = canvas.getContext("2d");
  rows.forEach((row, y) => [...row].forEach((level, x) => {
    pen.fillStyle = `hsl(${260 + 17 * level} 95% ${8 + 6 * level}%)`;
    pen.fillRect(x, y, 1, 1);
  }));
  return make("img", {className: "heat", src: canvas.toDataURL(), alt: "", style: place(seen)});
}

function example(unit, number) {
  return picture(unit.picture, `${unit.name}, from ${shortName(unit.origin)}`, box(unit.region, number));
}

function provenance(unit, item) {
  if (unit.labelled) return `a ${unit.domain} image that a person labelled.`;
  const which = unit.origin === item.path ? "this very image" : "a target image";
  return make("span", {className: "guess"}, `${which}, whose class is only the model's own guess.`);
}

function piece(item, term, number) {
  const matches = term.unit.matches.filter(([position]) => position !== item.picture).slice(0, 2);
  const opening = term.region
    ? ["Part ", make("span", {className: `number n${number}`}, `${number}`), " looks like this part of "]
    : ["It looks like "];
  return make("div", {className: "term"},
    example(term.unit, number),
    make("div", {className: "matches"}, matches.map(([position, region]) => patch(position, region, number))),
    quiet(opening, provenance(term.unit, item)));
}

function evidenceRow(item, terms) {
  const own = picture(item.picture, item.path, terms.map((term, n) => box(term.region, n + 1)));
  return make("div", {className: "grid evidence"}, own, terms.map((term, n) => piece(item, term, n + 1)));
}

function shareInWords(item, terms) {
  const size = some => some.reduce((total, term) => total + Math.abs(term.amount), 0);
  const share = size(terms.slice(0, data.shown)) / (size(terms) + Math.abs(item.rest) || 1);
  return share > 0.999 ? "this evidence is the whole score" : `this evidence is ${percent(share)} of the score`;
}

function theSum(item, terms) {
  const row = (cell, ...texts) => make("tr", {}, texts.map(text => make(cell, {}, text)));
  const tile = (node, caption) => make("figure", {}, node, make("figcaption", {}, caption));
  const tiles = (words, nodes) => nodes.length ? [quiet(words), make("div", {className: "grid tiles"}, nodes)] : [];
  const examples = some => some.map(({unit}) => tile(example(unit, 0), unit.labelled ? unit.name : `${unit.name} (a guess)`));
  return [
    make("table", {},
      row("th", "Evidence", "From", "Similarity × weight"),
      terms.map(({unit, similarity, weight, amount}) =>
        row("td", unit.name, shortName(unit.origin), `${similarity.toFixed(3)} × ${weight.toFixed(3)} = ${amount.toFixed(3)}`)),
      Math.abs(item.rest) >= 0.0005 && row("td", "Other classes' prototypes", "", item.rest.toFixed(3)),
      row("td", `Score of ${item.nearest}`, "", make("b", {}, item.score.toFixed(3)))),
    ...tiles("The rest of the evidence:", examples(terms.slice(data.shown))),
    ...tiles("Where each piece matches. Brighter is more alike.", terms.filter(term => term.map).map((term, n) =>
      tile(picture(item.picture, `Where part ${n + 1} matches`, heat(term.map, item.seen)), `part ${n + 1}`))),
    ...tiles("The images of this class that would add least. They had no part in the answer.", examples(termsOf(item.weakest))),
  ];
}

// Its contents are made when it is first opened.
function folded(summary, contents) {
  const node = make("details", {}, make("summary", {}, summary));
  node.addEventListener("toggle", () => node.append(...contents()), {once: true});
  return node;
}

function card(item, ...tools) {
  const heading = make("div", {className: "row"},
    make("h3", {}, item.label),
    make("span", {}, `${item.confidence < 0.995 ? percent(item.confidence) : "over 99%"} sure`),
    item.truth !== null && (item.wrong ? tag(`wrong: it is ${item.truth}`, "wrong") : tag("right", "right")),
    wasChanged(item) && tag(`before adapting: ${item.before}`),
    make("span", {className: "quiet name", title: item.path, style: "margin-right:auto"}, shortName(item.path)),
    tools);
  if (!item.evidence) return make("section", {className: "card case"}, heading, evidenceRow(item, []));
  const terms = termsOf(item.evidence);
  return make("section", {className: "card case"},
    heading,
    item.nearest !== item.label && make("p", {}, `It seems to be of no known class. The nearest is ${item.nearest}:`),
    evidenceRow(item, terms.slice(0, data.shown)),
    folded(`The sum: ${shareInWords(item, terms)}`, () => theSum(item, terms)),
    folded(`Why not ${item.rival}?`, () => [
      make("p", {}, `${item.rival} scores ${item.rivalScore.toFixed(2)}, against ${item.score.toFixed(2)}. Its best evidence:`),
      evidenceRow(item, termsOf(item.rivalEvidence)),
    ]));
}
