// Reads the forms, calls the server, and puts what views.js makes of each answer on the page.

import * as views from "./views.js";

const STATUS_MS = 3000;
const $ = (id) => document.getElementById(id);
const running = new Map(); // by panel, so that a slow answer never replaces a later one
let token = ""; // kept nowhere else

async function call(method, body, signal) {
  const response = await fetch(`v1/${method}`, {
    method: body ? "POST" : "GET",
    headers: token ? { authorization: `Bearer ${token}` } : {},
    body,
    signal,
  });
  $("access").hidden = response.status !== 401;
  const answer = JSON.parse(await response.text(), keepLargeNumbers);
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}

function keepLargeNumbers(key, value, context) {
  const rounds = Number.isInteger(value) && !Number.isSafeInteger(value);
  return rounds && context ? JSON.rawJSON(context.source) : value;
}

function clear(panel) {
  running.get(panel)?.abort();
  $(panel).replaceChildren();
}

// Fills a panel with what `make` returns, or with its error.
async function fill(panel, make) {
  running.get(panel)?.abort();
  const { signal } = running.set(panel, new AbortController()).get(panel);
  $(panel).ariaBusy = "true";
  const content = await make(signal).catch((error) => [views.error(error.message)]);
  if (signal.aborted) return;
  $(panel).replaceChildren(...content);
  $(panel).ariaBusy = "false";
}

function request(more) {
  const given = { query: $("query").value, ...more };
  for (const input of $("settings").querySelectorAll("input")) {
    if (input.type === "checkbox") given[input.name] = input.checked;
    else if (input.value.trim() === "") continue;
    else if (input.type === "number") given[input.name] = input.valueAsNumber;
  }
  // The filter goes as typed, so that the server sees every digit and any key given twice.
  const filter = $("search").elements.filter.value.trim() || "null";
  try {
    JSON.parse(filter);
  } catch (error) {
    throw new Error(`the filter is not valid JSON: ${error.message}`);
  }
  return `${JSON.stringify(given).slice(0, -1)},"filter":${filter}}`;
}

function showStatus() {
  return fill("shards", async (signal) => {
    const status = await call("status", undefined, signal);
    $("index").textContent = views.summary(status);
    return views.shards(status);
  });
}

function onSubmit(form, act) {
  $(form).addEventListener("submit", (event) => {
    event.preventDefault();
    act();
  });
}

onSubmit("search", () => {
  clear("verdict");
  fill("hits", async (signal) => {
    clear("trace");
    const result = await call("search", request({ explain: true }), signal);
    $("trace").append(...views.trace(result.trace));
    return [...result.warnings.map(views.warning), ...views.hits(result.hits)];
  });
});

onSubmit("why", () =>
  fill("verdict", async (signal) => {
    const body = `{"id":${JSON.stringify($("wanted").value)},"search":${request()}}`;
    return views.verdict(await call("why", body, signal));
  }),
);

onSubmit("access", () => {
  token = $("token").value.trim();
  showStatus();
});

showStatus();
setInterval(() => document.hidden || showStatus(), STATUS_MS);
