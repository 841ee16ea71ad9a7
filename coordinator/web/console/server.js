// Calls the server, and words each way in which a call can fail.

const TOKEN = /^[\w.~+/=-]*$/;
let token = ""; // kept nowhere else

export class NoAnswer extends Error {}
export class NeedsToken extends Error {}
export class LostShard extends Error {}

export function useToken(given) {
  token = given;
}

export async function call(method, body, signal) {
  if (!TOKEN.test(token)) {
    throw new NeedsToken("A token has only letters, digits and -._~+/=. Enter it without its role.");
  }
  let response, answer;
  try {
    const headers = token ? { authorization: `Bearer ${token}` } : {};
    response = await fetch(`v1/${method}`, { method: body ? "POST" : "GET", headers, body, signal });
    answer = parse(await response.text());
  } catch (error) {
    if (!(error instanceof SyntaxError)) {
      throw new NoAnswer("There is no answer from the server. It may be stopped, frozen or out of reach.");
    }
  }
  if (response.ok && answer) return answer;
  throw failure(response, answer?.error);
}

export const parse = (json) => JSON.parse(json, keepLargeNumbers);

function keepLargeNumbers(key, value, context) {
  const rounds = Number.isInteger(value) && !Number.isSafeInteger(value);
  return rounds && context ? JSON.rawJSON(context.source) : value;
}

function failure({ status, statusText }, error) {
  if (!error?.code || !error.message) {
    const reply = `${status} ${statusText}`.trim();
    return new NoAnswer(`There is no answer from the server. A proxy replied in its place, with ${reply}.`);
  }
  if (error.code === "UNAUTHENTICATED") {
    return new NeedsToken(token ? "That token was not accepted. Enter another." : "This server needs a token.");
  }
  const lost = error.code === "UNAVAILABLE" && /^shard (\d+) /.exec(error.message);
  return lost ? new LostShard(`Shard ${lost[1]} is unavailable. Try again shortly.`) : new Error(error.message);
}
