// Turns the server's answers into elements. Strings only ever become text nodes.

const CONTEXT = 160; // characters shown on each side of a match in a long text
const SPECIAL = /^(\[.+\]|<.+>)$/; // a query's [CLS], [MASK] and the like
const COUNTERS = {
  cells: "cells_probed",
  "token hits": "token_hits",
  candidates: "candidate_docs",
  kept: "pruned_docs_kept",
  rescored: "rescored_docs",
  vectors: "vectors_rescored",
  bytes: "bytes_read",
};

function make(tag, properties, ...children) {
  const { style, ...others } = properties;
  const element = Object.assign(document.createElement(tag), others);
  for (const [name, value] of Object.entries(style ?? {})) element.style.setProperty(name, value);
  element.append(...children);
  return element;
}

const count = (number) => number.toLocaleString("en");
const ms = (number) => `${number.toFixed(2)} ms`;
const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);

function table(heads, rows) {
  const row = (tag, cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, cell)));
  const body = rows.map((cells) => row("td", cells));
  return make("div", { className: "scrolls" }, make("table", {}, row("th", heads), ...body));
}

export const error = (message) => make("p", { className: "error", role: "alert" }, message);
export const warning = (message) => make("p", { className: "warning", role: "status" }, `Warning: ${message}`);

export function hits(found) {
  return found.length ? found.map(hit) : [make("p", { className: "faint" }, "No document matches.")];
}

function hit({ id, score, text, metadata, matches }, at) {
  const characters = Array.from(text); // spans count code points, and JavaScript does not
  const parts = make("details", {}, make("summary", {}, "score by query token"));
  const fillParts = () => parts.append(partsTable(matches));
  parts.addEventListener("toggle", fillParts, { once: true });
  const about = Object.keys(metadata).length ? JSON.stringify(metadata) : "";
  return make(
    "article",
    {},
    make(
      "h3",
      {},
      make("span", { className: "faint" }, `${at + 1}`),
      make("bdi", { className: "id" }, id),
      make("span", { className: "score" }, score.toFixed(2)),
    ),
    make("p", { className: "text", dir: "auto" }, ...highlight(characters, matches)),
    make("footer", {}, parts, make("code", {}, about)),
  );
}

function partsTable(matches) {
  const rows = matches.map((each) => [each.query_token, each.token || "-", each.score.toFixed(3)]);
  return table(["query token", "document token", "score"], rows);
}

function highlight(characters, matches) {
  const placed = matches.filter((match) => match.start !== null);
  const spans = Map.groupBy(placed.toSorted((a, b) => a.start - b.start), (match) => match.start);
  const pieces = [];
  let at = 0;
  for (const [start, group] of spans) {
    const end = Math.max(...group.map((match) => match.end));
    if (end <= at) continue;
    const words = group.filter((match) => !SPECIAL.test(match.query_token));
    const strength = Math.max(0, ...words.map((match) => match.score));
    const title = group.map((each) => `${each.query_token} ${each.score.toFixed(2)}`).join("\n");
    const marked = characters.slice(Math.max(at, start), end).join("");
    pieces.push(...shortened(characters.slice(at, start)));
    pieces.push(make("mark", { title, style: { "--strength": strength } }, marked));
    at = end;
  }
  return [...pieces, ...shortened(characters.slice(at))];
}

function shortened(characters) {
  if (characters.length < 3 * CONTEXT) return [characters.join("")];
  const hidden = characters.slice(CONTEXT, -CONTEXT);
  const more = make("button", { className: "more" }, `${count(hidden.length)} more characters`);
  more.addEventListener("click", () => more.replaceWith(hidden.join("")));
  return [characters.slice(0, CONTEXT).join(""), more, characters.slice(-CONTEXT).join("")];
}

export function verdict({ lost_at, reason }) {
  const stage = make("strong", {}, lost_at ? `Lost at ${lost_at}. ` : "Found. ");
  return [make("p", {}, stage, reason)];
}

export function trace(total) {
  const stages = Object.entries(total.stages);
  const times = stages.map(([, time]) => Math.max(0, time));
  const steps = stages.map(([name, time], at) =>
    lane(name, time, sum(times), sum(times.slice(0, at)), [[name, times[at]]]),
  );
  const slowest = Math.max(...total.shards.map((shard) => shard.latency_ms));
  const shards = total.shards.map((shard, number) =>
    lane(`shard ${number}`, shard.latency_ms, slowest, 0, Object.entries(shard.stages)),
  );
  const counters = (name, part) => [name, ...Object.values(COUNTERS).map((c) => count(part[c]))];
  const rows = total.shards.map((shard, number) => counters(`${number}`, shard));
  const about = `${ms(total.latency_ms)}, ${count(total.query_tokens)} query tokens`;
  return [
    make("h2", {}, "Trace ", make("span", { className: "faint" }, about)),
    make("div", { className: "waterfall" }, ...steps.flat()),
    make("div", { className: "waterfall scrolls" }, ...shards.flat()),
    table(["shard", ...Object.keys(COUNTERS)], [...rows, counters("all", total)]),
  ];
}

// One row of a waterfall that is `whole` milliseconds wide.
function lane(label, time, whole, offset, stages) {
  const percent = (part) => `${(100 * part) / (whole || 1)}%`;
  const bars = stages.map(([name, part]) =>
    make("i", { className: name, title: `${name}: ${ms(part)}`, style: { width: percent(part) } }),
  );
  bars[0]?.style.setProperty("margin-left", percent(offset));
  return [make("span", {}, label), make("div", {}, ...bars), make("span", {}, ms(time))];
}

export function summary({ documents, vectors, generation, model }) {
  const sizes = `${count(documents)} documents, ${count(vectors)} vectors`;
  return `${sizes}, generation ${generation}${model && `, ${model}`}`;
}

export function shards(status) {
  const rows = status.shards.map((row) => [
    `${row.shard}`,
    `${row.replica}`,
    make("span", { className: `state ${row.state}` }, row.state),
    row.device,
    count(row.documents),
    `${count(Math.round(row.memory_bytes / 1e6))} MB`,
  ]);
  const faults = status.shards
    .filter((row) => row.last_error)
    .map((row) => `shard ${row.shard}, replica ${row.replica} on ${row.node}: ${row.last_error}`);
  return [
    make("h2", {}, "Shards"),
    table(["shard", "replica", "state", "device", "documents", "memory"], rows),
    ...faults.map((fault) => make("p", { className: "faint" }, `Last error of ${fault}`)),
  ];
}
