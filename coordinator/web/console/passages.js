// Shows a hit's title and best passage, with the words that match the query marked.

import { button, count, make } from "./elements.js";

const LONGEST_TITLE = 200; // characters, as are the next three
const LONGEST_PASSAGE = 1200;
const EXCERPT = 600; // shown of a longer passage
const LONGEST_WORD = 60;
const SPECIAL = /^(\[.+\]|<.+>)$/; // a query's [CLS], [MASK] and the like
const RIGHT_TO_LEFT = /[\p{sc=Arab}\p{sc=Hebr}\p{sc=Syrc}\p{sc=Thaa}\p{sc=Nkoo}\p{sc=Adlm}]/u;
const WORDS = new Intl.Segmenter(undefined, { granularity: "word" });

// By its words. dir="auto" goes by the first letter, which may be that of a product's name.
export function direction(text) {
  const words = text.match(/[\p{L}\p{M}]+/gu) ?? [];
  return words.filter((word) => RIGHT_TO_LEFT.test(word)).length > 0.4 * words.length ? "rtl" : "ltr";
}

export function titleAndPassage({ text, passage, matches }) {
  const index = indexer(text);
  const marks = findMarks(text, matches, index);
  const lineEnd = text.trimEnd().indexOf("\n");
  const body = lineEnd > 0 && lineEnd <= LONGEST_TITLE ? lineEnd + 1 : 0; // where the title ends
  let [start, end] = passage ? [index(passage.start), index(passage.end)] : [0, text.length];
  [start, end] = [Math.max(start, body), Math.max(end, body)];
  if (end - start > LONGEST_PASSAGE) [start, end] = excerpt(text, marks, start, end);

  const shown = make("div", { className: "passage" });
  const more = (from, to, where, act) =>
    text.slice(from, to).trim() ? [button(`${count(to - from)} characters ${where}`, act, "more")] : [];
  const show = (from, to) =>
    shown.replaceChildren(
      ...more(body, from, "before", () => show(body, to)),
      make("p", { className: "text" }, lines(text, marks, from, to)),
      ...more(to, text.length, "after", () => show(from, text.length)),
    );
  show(start, end);
  return body ? [make("h4", {}, lines(text, marks, 0, lineEnd)), shown] : [shown];
}

// The server counts code points, and JavaScript counts some of them twice.
function indexer(text) {
  const pairs = [...text.matchAll(/[\u{10000}-\u{10ffff}]/gu)].map((pair, n) => pair.index - n);
  return (point) => point + pairs.findLastIndex((at) => at < point) + 1;
}

function wordAt(text, at) {
  const from = Math.max(0, at - LONGEST_WORD);
  const word = WORDS.segment(text.slice(from, at + LONGEST_WORD)).containing(at - from);
  return word ? [from + word.index, from + word.index + word.segment.length] : [at, at];
}

// The whole words that the query's own tokens match, in order and without overlaps.
function findMarks(text, matches, index) {
  const placed = matches.filter((each) => each.start !== null && !SPECIAL.test(each.query_token));
  const marks = [];
  for (const match of placed.toSorted((a, b) => a.start - b.start)) {
    const [start] = wordAt(text, index(match.start));
    const [, end] = wordAt(text, index(match.end) - 1);
    if (!(start < marks.at(-1)?.end)) marks.push({ start, end, strength: 0, tokens: [] });
    const mark = marks.at(-1);
    mark.end = Math.max(mark.end, end);
    mark.strength = Math.max(mark.strength, Math.min(1, Math.max(0, match.score)) ** 2);
    mark.tokens.push(`${match.query_token} ${match.score.toFixed(2)}`);
  }
  return marks;
}

// The part of a long passage that has the strongest marks.
function excerpt(text, marks, start, end) {
  const around = (mark) => Math.max(start, Math.min(mark.start - EXCERPT / 4, end - EXCERPT));
  const weight = (from) =>
    marks
      .filter((mark) => from <= mark.start && mark.end <= from + EXCERPT)
      .reduce((total, mark) => total + mark.strength ** 2, 0);
  const best = marks.map(around).reduce((a, b) => (weight(b) > weight(a) ? b : a), start);
  return [Math.max(start, wordAt(text, best)[0]), Math.min(end, wordAt(text, best + EXCERPT - 1)[1])];
}

// Each line has a direction of its own.
function lines(text, marks, start, end) {
  const all = document.createDocumentFragment();
  let at = start;
  for (const line of text.slice(start, end).split(/(?<=\n)/)) {
    const [pieces, stop] = [[], at + line.length];
    for (const mark of marks.filter((each) => each.end > at && each.start < stop)) {
      const [from, to] = [Math.max(mark.start, at), Math.min(mark.end, stop)];
      const look = { title: mark.tokens.join("\n"), style: { "--strength": mark.strength } };
      pieces.push(text.slice(at, from), make("mark", look, text.slice(from, to)));
      at = to;
    }
    all.append(make("span", { dir: direction(line) }, ...pieces, text.slice(at, stop)));
    at = stop;
  }
  return all;
}
