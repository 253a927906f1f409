// Keeps the page up to date, and acts on what the user does.

import * as api from "./api.js";
import { html, show } from "./dom.js";
import { MOST_ROWS, badge, panels } from "./panels.js";
import { parse } from "./trace.js";

const REFRESH_MS = 1000;
const MOST_BUSY_SHARE = 0.25; // a huge trace or a slow server is asked for less often

const main = document.querySelector("main");
const [status, notices, unlock, key, refusal] = ["status", "notices", "unlock", "key", "refusal"].map((id) =>
  document.getElementById(id),
);

const limits = { jobs: 10, matrices: 20 };
let shown = null; // the job that is drawn, with its trace
let failedAction = null;
let timer;
let latestRound = 0;

function report(kind, label, ...troubles) {
  show(status, badge(kind, label));
  show(notices, troubles.map((text) => text && html("p", { class: "notice" }, text)));
}

// The job that the address names; otherwise the latest that runs, or just the latest.
async function jobToShow(jobs) {
  const id = location.hash.match(/^#job=(\w+)$/)?.[1];
  if (!id) return [jobs.find((job) => job.state === "running") ?? jobs[0], false];
  return [jobs.find((job) => job.id === id) ?? (await api.job(id)), true];
}

async function loadShown(jobs) {
  const [job, isChosen] = await jobToShow(jobs);
  if (!job) return null;
  const isSettled = shown?.job.id === job.id && shown.job.state === job.state && job.state !== "running";
  const trace = isSettled ? shown.trace : parse(JSON.parse(await (await api.trace(job.id)).text()));
  return { job, trace, isChosen };
}

async function load() {
  const overview = await api.overview(limits);
  try {
    return { overview, detail: await loadShown(overview.jobs) };
  } catch (error) {
    if (error.status !== 404) throw error;
    return { overview, detail: null, missing: `Cannot show that job: ${error.message}.` };
  }
}

function draw({ overview, detail, missing }) {
  const { trouble, version } = overview;
  shown = detail;
  unlock.hidden = true;
  main.classList.remove("stale");
  show(main, panels(overview, shown));
  const state = trouble ? ["warning", "Not ready"] : ["succeeded", `Ready · ${version}`];
  report(...state, trouble && `Not ready: ${trouble}.`, missing, failedAction);
}

function askForKey() {
  refusal.textContent = api.hasKey() ? "That key is wrong." : "";
  api.forgetKey();
  show(main);
  report("queued", "Locked");
  unlock.hidden = false;
  key.focus();
}

function markStale(error) {
  main.classList.add("stale");
  const cause = error instanceof api.Refusal ? `The server refused: ${error.message}.` : "The server does not answer.";
  report("failed", "Offline", `${cause} This page keeps trying, and meanwhile shows what it last knew.`);
}

async function refresh() {
  clearTimeout(timer);
  const [round, began] = [++latestRound, performance.now()];
  const { loaded, error } = await load().then((loaded) => ({ loaded }), (error) => ({ error }));
  if (round !== latestRound) return;
  if (error?.status === 401) return askForKey();
  const pause = error ? REFRESH_MS : Math.max(REFRESH_MS, (performance.now() - began) / MOST_BUSY_SHARE);
  if (!document.hidden) timer = setTimeout(refresh, pause);
  if (error) markStale(error);
  else draw(loaded);
}

const ACTIONS = {
  cancel: api.cancel,
  more(list) {
    limits[list] = Math.min(limits[list] * 5, MOST_ROWS);
  },
  // A plain link could not carry the API key.
  async download(id) {
    const href = URL.createObjectURL(await api.trace(id));
    html("a", { href, download: `tilemul-${id}.trace.json` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  },
};

main.addEventListener("click", async ({ target }) => {
  const button = target.closest("button[data-action]");
  if (!button) return;
  button.disabled = true;
  failedAction = null;
  try {
    await ACTIONS[button.dataset.action](button.dataset.key);
  } catch (error) {
    failedAction = `“${button.textContent}” failed: ${error.message}.`;
  }
  button.disabled = false;
  refresh();
});

unlock.addEventListener("submit", (event) => {
  event.preventDefault();
  api.keepKey(key.value);
  unlock.reset();
  refresh();
});

window.addEventListener("hashchange", async () => {
  await refresh();
  document.getElementById("job")?.scrollIntoView({ block: "nearest" });
});

document.addEventListener("visibilitychange", () => {
  if (!document.hidden && unlock.hidden) refresh();
});

refresh();
