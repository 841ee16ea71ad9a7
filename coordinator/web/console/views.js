// Turns the server's answers into elements.

import { button, count, make } from "./elements.js";
import { titleAndPassage } from "./passages.js";

const COUNTERS = {
  cells: "cells_probed",
  "token hits": "token_hits",
  candidates: "candidate_docs",
  kept: "pruned_docs_kept",
  rescored: "rescored_docs",
  vectors: "vectors_rescored",
  bytes: "bytes_read",
};

const ms = (number) => `${number.toFixed(2)} ms`;
const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);

function table(heads, rows) {
  const row = (tag, cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, cell)));
  const body = rows.map((cells) => row("td", cells));
  return make("div", { className: "scrolls" }, make("table", {}, row("th", heads), ...body));
}

export const error = (message) => make("p", { className: "error", role: "alert" }, message);
const warning = (message) => make("p", { className: "warning", role: "status" }, `Warning: ${message}`);

export function waiting(doubt) {
  const message = doubt === "no answer" ? "There is no answer yet. Still waiting\u2026" : "Searching\u2026";
  return make("p", { className: "waiting faint" }, message);
}

export function result({ hits, warnings, missing_shards }) {
  const missing = missing_shards.map((shard) => `shard ${shard} was not searched, so hits may be missing`);
  const found = hits.length ? hits.map(hit) : [make("p", { className: "faint" }, "No document matches.")];
  return [...[...warnings, ...missing].map(warning), ...found];
}

function hit(found, at) {
  const { id, score, metadata, matches } = found;
  const parts = make("details", { hidden: !matches.length }, make("summary", {}, "score by query token"));
  const fillParts = () => parts.append(partsTable(matches));
  parts.addEventListener("toggle", fillParts, { once: true });
  const about = Object.keys(metadata).length ? JSON.stringify(metadata) : "";
  const article = make(
    "article",
    {},
    make(
      "h3",
      {},
      make("span", { className: "faint" }, `${at + 1}`),
      make("bdi", { className: "id" }, id),
      make("span", { className: "score" }, score.toFixed(2)),
    ),
    ...titleAndPassage(found),
    make("footer", {}, parts, make("code", {}, about)),
  );
  article.dataset.id = id;
  return article;
}

function partsTable(matches) {
  const rows = matches.map((each) => [each.query_token, each.token || "-", each.score.toFixed(3)]);
  return table(["query token", "document token", "score"], rows);
}

export function verdict({ lost_at, reason, fix }, applyFix) {
  const stage = make("strong", {}, lost_at ? `Lost at ${lost_at}. ` : "Found. ");
  const apply = Object.keys(fix).length ? [button("Run that search", applyFix)] : [];
  return [make("p", {}, stage, reason), ...apply];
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
  const sizes = [`${count(documents)} documents, `, vectors ? `${count(vectors)} vectors, ` : ""];
  return make("p", {}, ...sizes, `generation ${generation}`, model && `, ${model}`);
}

// A `doubt` replaces each state, when the status is an old one.
export function shards(status, doubt) {
  if (!status?.shards.length) return []; // a scoped token sees none
  const rows = status.shards.map((row) => [
    `${row.shard}`,
    `${row.replica}`,
    make("span", { className: `state ${doubt ? "" : row.state}` }, doubt || row.state),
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
