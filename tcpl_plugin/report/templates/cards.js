// A card shows one image, the model's answer and its evidence. `data` is what report/cases.py makes.
const shortName = path => path.split(/[\\/]/).slice(-2).join("/");
const wasChanged = item => item.before !== null && item.before !== item.label;
const tag = (text, kind = "") => make("span", {className: `tag ${kind}`}, text);
const quiet = (...text) => make("p", {className: "quiet"}, ...text);
const inDigits = margin => margin.toFixed(margin < 0.1 ? 3 : 2);
const termsOf = rows => rows.map(([unit, similarity, weight, here, there]) =>
  ({unit: data.units[unit], similarity, weight, here, there, amount: similarity * weight}));
const shownOf = terms => (terms.length <= data.mostShown ? terms : terms.slice(0, data.shown));

function place([left, top, right, bottom]) {
  return `left:${100 * left}%;top:${100 * top}%;width:${100 * (right - left)}%;height:${100 * (bottom - top)}%`;
}

// Each digit of a map says how strongly its cell is tinted.
function tint(rows, seen, against = []) {
  const canvas = make("canvas", {width: rows[0].length, height: rows.length}), pen = canvas.getContext("2d");
  for (const [levels, [red, green, blue, opacity]] of [[rows, data.tint], [against, data.against]]) {
    levels.forEach((row, y) => [...row].forEach((level, x) => {
      pen.fillStyle = `rgb(${red} ${green} ${blue} / ${opacity * level / 9})`;
      pen.fillRect(x, y, 1, 1);
    }));
  }
  return make("img", {className: "map", src: canvas.toDataURL(), alt: "", style: place(seen)});
}

// `marks` are a box, a map and a map for the runner-up, any of which may be missing. The maps span `seen`.
function picture({picture, seen}, alt, [region, map, against] = []) {
  const [src, aspect] = data.pictures[picture];
  const frame = make("span", {className: "frame", style: `--aspect:${aspect}`}, make("img", {src, alt}),
    map && tint(map, seen, against), region && make("span", {className: "box", style: place(region)}));
  return make("button", {className: "square", title: alt}, frame);
}

function citedPicture({unit, there}) {
  const node = picture(unit, `${unit.name}, from ${unit.origin}`, there);
  node.firstChild.dataset.origin = unit.origin;
  return node;
}

function provenance(unit, item) {
  if (unit.labelled) return `a labelled ${unit.domain} image`;
  const which = unit.origin === item.path ? "this very image" : "a target image";
  return make("span", {className: "guess"}, `${which}, whose class is only the model's own guess`);
}

function piece(item, term) {
  const [region, map] = term.here;
  return make("figure", {className: "term"},
    make("div", {className: "sides"}, (region || map) && picture(item, item.path, term.here), citedPicture(term)),
    make("figcaption", {}, make("b", {}, `${term.amount < 0 ? "" : "+"}${term.amount.toFixed(2)}`),
      region ? " This part looks like " : map ? " No one part stands out. It looks like " : " It looks like ",
      data.unit && `${data.unit} ${term.unit.number}, `,
      term.there[0] && "that part of ", provenance(term.unit, item), `: ${fileName(term.unit.origin)}`));
}

function evidenceRow(item, terms) {
  const own = make("div", {className: "own"}, picture(item, item.path));
  return make("div", {className: "evidence"}, own, shownOf(terms).map(term => piece(item, term)));
}

// The image with each part's share of the lead, between the best picture of each of the two classes.
function contrast(item) {
  const [, [next]] = item.scores, rival = data.classes[next];
  const best = (name, rows) => termsOf(rows.slice(0, 1)).map(term => make("figure", {},
    citedPicture({unit: term.unit, there: term.there[1] ? [] : term.there}),
    make("figcaption", {}, "Best for ", make("strong", {}, name), ": ", provenance(term.unit, item))));
  const key = item.contrast
    ? [make("span", {className: "for"}, "Pink"), ` favours ${item.nearest}, `, make("span", {className: "against"}, "blue"), ` favours ${rival}`]
    : ["The image"];
  return make("div", {className: "contrast"},
    make("p", {}, `Why ${item.nearest}, and not ${rival}? It leads by ${inDigits(item.margin)}.`),
    make("div", {className: "trio"},
      best(item.nearest, item.evidence),
      make("figure", {}, picture(item, item.path, [null, ...item.contrast ?? []]), make("figcaption", {}, key)),
      best(rival, new Map(item.rivals).get(next))));
}

function sumInWords(item, terms, score) {
  const shown = shownOf(terms), rest = shown.reduce((left, term) => left - term.amount, score);
  const addends = [...shown.map(term => term.amount.toFixed(2)), ...(Math.abs(rest) >= 0.005 ? [`${rest.toFixed(2)} not shown`] : [])];
  return `${item.nearest} scores ${score.toFixed(2)} = ${addends.join(" + ").replaceAll("+ -", "− ")}`;
}

function theSum(item, terms, score) {
  const row = (cell, ...texts) => make("tr", {}, texts.map(text => make(cell, {}, text)));
  const tile = term => make("figure", {}, citedPicture(term), make("figcaption", {}, term.unit.name, !term.unit.labelled && " (a guess)"));
  const tiles = (words, some) => (some.length ? [quiet(words), make("div", {className: "tiles"}, some.map(tile))] : []);
  return [
    make("table", {},
      row("th", "Evidence", "From", "Similarity × weight"),
      terms.map(({unit, similarity, weight, amount}) =>
        row("td", unit.name, shortName(unit.origin), `${similarity.toFixed(3)} × ${weight.toFixed(3)} = ${amount.toFixed(3)}`)),
      Math.abs(item.rest) >= 0.0005 && row("td", "From other classes' evidence", "", item.rest.toFixed(3)),
      row("td", `Score of ${item.nearest}`, "", make("b", {}, score.toFixed(3)))),
    quiet(`Its confidence is ${item.confidence.toFixed(2)}. That only ranks the answers for rejection, and is no part of this sum.`),
    ...tiles("The rest of the evidence:", terms.slice(shownOf(terms).length)),
    ...tiles("The images of this class that would add least. They had no part in the answer.", termsOf(item.weakest)),
  ];
}

// The class that was asked about; or else the true one, if the answer is wrong; or else the runner-up.
function firstRival(item) {
  const numbers = item.rivals.map(([number]) => number);
  const truth = data.classes.indexOf(item.truth);
  return !data.opensWhyNot && numbers.includes(truth) ? truth : numbers[0];
}

// Any class can be asked about. Where the page lacks its pictures, a command makes them.
function whyNot(item) {
  const scores = new Map(item.scores), evidence = new Map(item.rivals), [[winner, best]] = item.scores, answer = make("div", {});
  const listed = [...new Set([...scores.keys(), ...data.classes.keys()])].filter(number => number !== winner);
  const title = number => data.classes[number] + (scores.has(number) ? ` (${scores.get(number).toFixed(2)})` : "");
  const choice = make("select", {}, listed.map(number => make("option", {value: number}, title(number))));
  choice.onchange = () => {
    const number = Number(choice.value), name = data.classes[number];
    const score = scores.has(number) ? scores.get(number).toFixed(2) : `at most ${Math.min(...scores.values()).toFixed(2)}`;
    const opening = `${name} scores ${score}, against ${best.toFixed(2)} for ${item.nearest}. `;
    answer.replaceChildren(...(evidence.has(number)
      ? [make("p", {}, opening, "Its evidence:"), evidenceRow(item, termsOf(evidence.get(number)))]
      : [make("p", {}, opening, "To see its evidence:"),
        make("pre", {}, `${data.explain} ${quoted(item.path)} ${quoted(`--why-not=${name}`)} --out why-not`)]));
  };
  choice.value = firstRival(item);
  choice.onchange();
  return [make("label", {}, "Why not ", choice), answer];
}

// Its contents are made when it is first opened.
function folded(summary, contents, open = false) {
  const node = make("details", {}, make("summary", {}, summary));
  node.addEventListener("toggle", () => node.append(...contents()), {once: true});
  return Object.assign(node, {open});
}

function card(item, ...tools) {
  const heading = make("div", {className: "row"},
    make("h3", {}, item.label),
    item.truth !== null && (item.wrong ? tag(`wrong: it is ${item.truth}`, "wrong") : tag("right", "right")),
    wasChanged(item) && tag(`before adapting: ${item.before}`),
    !item.evidence && make("span", {className: "quiet"}, `confidence ${item.confidence.toFixed(2)}`),
    make("span", {className: "quiet name", title: item.path}, shortName(item.path)),
    tools);
  if (!item.evidence) return make("section", {className: "card case"}, heading, evidenceRow(item, []));
  const terms = termsOf(item.evidence), [[, score], [next, nextScore]] = item.scores;
  return make("section", {className: "card case"},
    heading,
    item.nearest !== item.label && make("p", {}, `It seems to be of no known class. The nearest is ${item.nearest}:`),
    contrast(item),
    evidenceRow(item, terms),
    folded(`${sumInWords(item, terms, score)}. Next is ${data.classes[next]}, with ${nextScore.toFixed(2)}.`, () => theSum(item, terms, score)),
    folded(`Why not ${data.classes[firstRival(item)]}, or another class?`, () => whyNot(item), data.opensWhyNot));
}
