// Runs the search that the page's address describes, and keeps the panels up to date.
// The search is in the address's fragment, which browsers send to no server or proxy.

import { button, update } from "./elements.js";
import { forgetFields, learnFields } from "./fields.js";
import { direction } from "./passages.js";
import { call, LostShard, NeedsToken, NoAnswer, useToken } from "./server.js";
import * as views from "./views.js";

const STATUS_PAUSE_MS = 2000;
const STATUS_TIMEOUT_MS = 4000; // a search has none, since a slow one is not a fault
const MOST_EXPLAINED = 1000;
const SAMPLE = JSON.stringify({ limit: 100, fields: ["metadata"], keep_seconds: 0 });
const $ = (id) => document.getElementById(id);
const inputs = [...$("search").querySelectorAll("input")];
const running = new Map(); // by panel, so that a slow answer never replaces a later one
let shown = null; // the settings and the generation of the hits on the page
let lastStatus = null;

// Ends what the panel was waiting for, and returns the signal for its next call.
function restart(panel) {
  running.get(panel)?.abort();
  return running.set(panel, new AbortController()).get(panel).signal;
}

function clear(panel) {
  $(panel).replaceChildren();
  $(panel).ariaBusy = "false";
  return restart(panel);
}

// Fills a panel with what `make` returns, or with its error.
async function fill(panel, make) {
  const signal = clear(panel);
  $(panel).ariaBusy = "true";
  $(panel).append(views.waiting());
  const content = await make(signal).catch((error) => (signal.aborted ? [] : report(error, panel)));
  if (signal.aborted) return;
  $(panel).replaceChildren(...content);
  $(panel).ariaBusy = "false";
}

function report(error, panel) {
  if (error instanceof NeedsToken) {
    $("access").hidden = false;
    update($("refusal"), [new Text(error.message)]);
    return [];
  }
  const canSkip = error instanceof LostShard && panel === "hits" && !addressed().has("allow_partial");
  const skip = () => go(changed(addressed(), { allow_partial: true }));
  return [views.error(error.message), ...(canSkip ? [button("Search the other shards", skip)] : [])];
}

const addressed = () => new URLSearchParams(location.hash.slice(1));

function typed() {
  return new URLSearchParams([...new FormData($("search"))].filter(([, value]) => value !== ""));
}

// A null or a false removes a setting.
function changed(settings, changes) {
  const copy = new URLSearchParams(settings);
  for (const [name, value] of Object.entries(changes)) {
    if (value === null || value === false) copy.delete(name);
    else copy.set(name, value === true ? "on" : value);
  }
  return copy;
}

function request(settings, more) {
  const given = { query: settings.get("query"), ...more };
  for (const { name, type } of inputs.filter((input) => settings.has(input.name))) {
    if (type === "checkbox") given[name] = true;
    if (type === "number") given[name] = Number(settings.get(name));
  }
  // The filter goes as typed, so that the server sees every digit and any key given twice.
  const filter = settings.get("filter")?.trim() || "null";
  try {
    JSON.parse(filter);
  } catch (error) {
    throw new Error(`the filter is not valid JSON: ${error.message}`);
  }
  return `${JSON.stringify(given).slice(0, -1)},"filter":${filter}}`;
}

function go(settings) {
  if (`${settings}` !== `${addressed()}`) history.pushState(null, "", `#${settings}`);
  return showAddressed();
}

function showAddressed() {
  const given = addressed();
  for (const input of inputs) {
    if (input.type === "checkbox") input.checked = given.has(input.name);
    else input.value = given.get(input.name) ?? input.defaultValue;
  }
  $("query").dir = direction($("query").value);
  document.title = [$("query").value, "latefleet"].filter(Boolean).join(" - ");
  clear("verdict");
  return showHits(typed());
}

function showHits(settings) {
  shown = null;
  clear("trace");
  if (!settings.has("query")) return clear("hits");
  return fill("hits", async (signal) => {
    const explain = Number(settings.get("k")) <= MOST_EXPLAINED;
    const result = await call("search", request(settings, { explain }), signal);
    shown = { settings, generation: result.generation };
    learnFields(result.hits);
    if (result.trace) $("trace").append(...views.trace(result.trace)); // a scoped token gets none
    return views.result(result);
  });
}

// It is about the hits that are shown, whatever has been typed since.
function showVerdict(id) {
  return fill("verdict", async (signal) => {
    if (!shown) throw new Error("Search first, then ask about a document.");
    const { settings, generation } = shown;
    const search = request(changed(settings, { allow_partial: null }));
    const verdict = await call("why", `{"id":${JSON.stringify(id)},"search":${search}}`, signal);
    if (verdict.generation !== generation || settings.has("allow_partial")) await showHits(settings);
    return views.verdict(verdict, async () => {
      await go(changed(settings, verdict.fix));
      const hit = [...$("hits").querySelectorAll("article")].find((each) => each.dataset.id === id);
      hit?.classList.add("wanted");
      hit?.scrollIntoView({ block: "nearest" });
    });
  });
}

async function showStatus() {
  const signal = restart("shards");
  const either = AbortSignal.any([signal, AbortSignal.timeout(STATUS_TIMEOUT_MS)]);
  const outcome = await call("status", undefined, either).catch((error) => error);
  if (signal.aborted) return;
  const isFault = outcome instanceof Error;
  if (!isFault) lastStatus = outcome;
  if (!(outcome instanceof NoAnswer)) $("access").hidden = !(outcome instanceof NeedsToken);
  const doubt = outcome instanceof NoAnswer ? "no answer" : isFault ? "unknown" : "";
  update($("index"), isFault ? report(outcome) : [views.summary(outcome)]);
  update($("shards"), views.shards(lastStatus, doubt));
  for (const each of document.querySelectorAll(".waiting")) each.replaceWith(views.waiting(doubt));
}

async function followStatus() {
  if (!document.hidden) await showStatus();
  setTimeout(followStatus, STATUS_PAUSE_MS);
}

// The fields come from documents that the token may read, so no tenant sees another's.
function sampleFields() {
  forgetFields();
  call("scan", SAMPLE, restart("fields")).then(
    (page) => learnFields(page.documents),
    () => {}, // the other panels say what is wrong, and hits bring fields too
  );
}

function onSubmit(form, act) {
  $(form).addEventListener("submit", (event) => {
    event.preventDefault();
    act();
  });
}

onSubmit("search", () => go(typed()));
onSubmit("why", () => showVerdict($("wanted").value));
onSubmit("access", () => {
  useToken($("token").value.trim());
  $("token").value = $("refusal").textContent = "";
  sampleFields();
  showStatus();
  go(typed().has("query") ? typed() : addressed());
});
$("query").addEventListener("input", () => ($("query").dir = direction($("query").value)));
addEventListener("popstate", showAddressed);

sampleFields();
showAddressed();
followStatus();
