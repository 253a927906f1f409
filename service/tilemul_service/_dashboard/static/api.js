// Talks to the server that sent this page. Addresses are relative, so a proxy may add a prefix.

import { parseExactly } from "./json.js";

const KEY = "tilemul-api-key";
const PATIENCE_MS = 15_000;

export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const forgetKey = () => sessionStorage.removeItem(KEY);
export const keepKey = (key) => sessionStorage.setItem(KEY, key.trim());

async function ask(path, method = "GET", body = undefined) {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  const response = await fetch(path, { method, headers, body, signal: AbortSignal.timeout(PATIENCE_MS) });
  if (response.ok) return response;
  const problem = await response.json().catch(() => null); // a proxy's own errors are not JSON
  throw new Refusal(response.status, problem?.detail ?? `the answer was ${response.status}`);
}

const jobPath = (id) => `v1/jobs/${encodeURIComponent(id)}`;

export const overview = async (wanted) => (await ask(`dashboard/overview?${new URLSearchParams(wanted)}`)).json();
export const job = async (id) => (await ask(jobPath(id))).json();
export const trace = async (id) => (await ask(`${jobPath(id)}/trace`)).blob();
export const cancel = async (id) => (await ask(jobPath(id), "DELETE")).json();

// How many rows match, and the first of them or the best for some keywords. The filter goes as it was typed, once it
// is known to be one JSON value.
export async function tryFilter(name, filter, keywords, limit) {
  const [path, where] = [`v1/collections/${encodeURIComponent(name)}`, filter.trim() || "null"];
  JSON.parse(where);
  const { count } = await (await ask(`${path}/count`, "POST", `{"where": ${where}}`)).json();
  const page = keywords
    ? await ask(`${path}/search`, "POST", `{"where": ${where}, "k": ${limit}, "text": ${JSON.stringify(keywords)}}`)
    : await ask(`${path}/rows`, "POST", `{"where": ${where}, "limit": ${limit}}`);
  const { ids, scores, metadata } = parseExactly(await page.text());
  const row = (id, at) => ({
    id: JSON.stringify(id),
    score: scores && Number(JSON.stringify(scores[at])),
    metadata: JSON.stringify(metadata[at]),
  });
  return { count, rows: ids.map(row) };
}
