// Offers filters on the fields of the documents that this page has been shown.

import { button, make } from "./elements.js";
import { parse } from "./server.js";

const MOST_FIELDS = 24;
const MOST_VALUES = 8; // of each field
const LONGEST_VALUE = 40;
const UNFILTERABLE = /^(and|or|not|\$.*|)$|\./;
const conditions = new Map(); // a set of JSON texts, by path

export function forgetFields() {
  conditions.clear();
  learnFields([]);
}

export function learnFields(documents) {
  for (const { metadata } of documents) learn("", metadata);
  const input = document.querySelector("[name=filter]");
  const filters = [...conditions].map(([path, values]) =>
    [...values].map((value) => `{${JSON.stringify(path)}: ${value}}`),
  );
  const adders = [...conditions.keys()].map((path, at) => button(path, () => add(input, filters[at][0])));
  input.placeholder = filters[0]?.[0] ?? "";
  input.list.replaceChildren(...filters.flat().map((value) => make("option", { value })));
  document.getElementById("fields").replaceChildren(...adders);
}

function learn(path, value) {
  if (value === null || value === "") return;
  if (Array.isArray(value)) return value.forEach((item) => learn(path, item));
  if (typeof value === "object" && !JSON.isRawJSON?.(value)) {
    const keys = Object.keys(value).filter((key) => !UNFILTERABLE.test(key));
    return keys.forEach((key) => learn(path ? `${path}.${key}` : key, value[key]));
  }
  if (!conditions.has(path) && conditions.size < MOST_FIELDS) conditions.set(path, new Set());
  const [values, json] = [conditions.get(path), JSON.stringify(value)];
  if (values?.size < MOST_VALUES) values.add(json.length > LONGEST_VALUE ? '{"exists": true}' : json);
}

function add(input, filter) {
  try {
    input.value = JSON.stringify({ ...parse(filter), ...parse(input.value.trim() || "{}") });
  } catch {
    // What is half typed stays as it is.
  }
  input.focus();
}
