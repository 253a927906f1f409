// Keeps the page up to date, and acts on what the user does.
// The overview and the drawn job are asked for apart, so that a slow or failed trace holds up nothing else.

import * as api from "./api.js";
import { html, show } from "./dom.js";
import * as format from "./format.js";
import { MOST_ROWS, badge, panels } from "./panels.js";
import { Poller } from "./poller.js";
import { parse } from "./trace.js";

const REFRESH_MS = 1000;
const SLOWEST_TRACE_REFRESH_MS = 5000;
const TRACE_PAUSE_FACTOR = 3; // a trace that takes long is asked for less often
const FAILURE_SHOWN_MS = 15_000;
const TRIED_ROWS = 5;
const KEY_REFUSALS = {
  401: "That key is wrong.",
  403: "That key is read-only. This page lists everyone's jobs, so it needs the API key.",
};

const main = document.querySelector("main");
const [status, notices, unlock, key, refusal] = ["status", "notices", "unlock", "key", "refusal"].map((id) =>
  document.getElementById(id),
);

const wanted = { jobs: 10, matrices: 20, collections: 10, search: "", tried: "" };
const pending = new Set(); // the buttons whose action is under way, as "action key"
let overview = null;
let outage = null; // why the overview is not current: "slow", or the error
let shown = null; // the job that is drawn, its trace, and any trouble with that
let missing = null; // why the job in the address cannot be shown
let failure = null; // the latest action that failed
let picked = null; // the collection in the filter's picker
let trial = null; // the filter last tried: its collection, text and keywords, the rows shown in full, and its result
let cancelled = null; // the job last cancelled here keeps its row, so that no other slides under the pointer

const chosenId = () => location.hash.match(/^#job=(\w+)$/)?.[1];
const isLocked = () => !unlock.hidden;
const listed = (id) => overview.jobs.find((job) => job.id === id);
const cause = (error) => (error instanceof api.Refusal ? error.message : "the server does not answer");

function condition() {
  const stale = overview ? " This page keeps trying, and meanwhile shows what it last knew." : "";
  if (outage === "slow") return ["warning", "Slow", `The server is slow to answer.${stale}`];
  if (outage instanceof api.Refusal) return ["failed", "Offline", `The server refused: ${outage.message}.${stale}`];
  if (outage) return ["failed", "Offline", `The server does not answer.${stale}`];
  if (isLocked()) return ["queued", "Locked"];
  if (overview.trouble) return ["warning", "Not ready", `Not ready: ${overview.trouble}.`];
  return ["succeeded", `Ready · ${overview.version}`];
}

function draw() {
  if (!overview && !outage && !isLocked()) return;
  const [kind, label, trouble] = condition();
  show(status, badge(kind, label));
  show(notices, [trouble, missing, failure?.text].map((text) => text && html("p", { class: "notice" }, text)));
  main.classList.toggle("stale", outage instanceof Error);
  if (!overview) return show(main);
  const jobs = cancelled && !listed(cancelled.id) ? inOrder([...overview.jobs, cancelled]) : overview.jobs;
  const detail = shown && { ...shown, job: newer(shown.job), isChosen: Boolean(chosenId()) };
  const view = { pending, picked, trial, search: wanted.search, hasKey: api.hasKey() };
  show(main, panels({ ...overview, jobs }, detail, view));
  const picker = document.getElementById("picker");
  if (picker && picker.value !== picked) picker.value = picked;
}

const inOrder = (jobs) => jobs.sort((a, b) => new Date(b.created) - new Date(a.created));
const newer = (job) => (job.finished ? job : (listed(job.id) ?? job));

function askForKey(error) {
  if (api.hasKey()) refusal.textContent = KEY_REFUSALS[error.status];
  api.forgetKey();
  overview = outage = shown = missing = failure = trial = null;
  if (isLocked()) return;
  unlock.hidden = false;
  key.focus();
}

// It goes on asking while the page is locked, since the server may come back without a key.
const overviews = new Poller({
  load: () => api.overview(wanted),
  pauseMs: () => REFRESH_MS,
  onSlow() {
    outage ??= "slow";
    draw();
  },
  onError(error) {
    if (error.status === 401 || (error.status === 403 && api.hasKey())) askForKey(error);
    else outage = error;
    draw();
  },
  onValue(value) {
    const isFirst = !overview;
    [overview, outage, unlock.hidden, refusal.textContent] = [value, null, true, ""];
    if (failure?.action === "cancel" && listed(failure.key)?.finished) failure = null;
    if (isFirst) details.now();
    if (!value.collection_names.includes(picked)) pick(value.collection_names[0]);
    if (trial && !trial.isRunning && trial.state !== JSON.stringify(value.tried_state)) runTrial(trial);
    draw();
  },
});

function pick(name) {
  [picked, trial, wanted.tried] = [name, null, ""];
}

// A trial runs again when its collection may have changed, so the page never shows rows that are gone.
async function runTrial(own) {
  [own.isRunning, own.state] = [true, JSON.stringify(overview.tried_state)];
  try {
    own.result = await api.tryFilter(own.name, own.where, own.keywords, TRIED_ROWS);
  } catch (error) {
    own.result = { error: error instanceof SyntaxError ? `it is not JSON (${error.message})` : cause(error) };
  }
  own.isRunning = false;
  draw();
}

// The job that the address names, by its whole or short id; otherwise the latest that runs, or just the latest.
function candidate() {
  const id = chosenId();
  if (!id) return overview.jobs.find((job) => job.state === "running") ?? overview.jobs[0];
  return listed(id);
}

const traceOf = (job) => (shown?.job.id === job.id ? shown.trace : null);

async function loadDetail() {
  if (!overview) return null;
  const job = candidate() ?? (chosenId() && (await api.job(chosenId())));
  if (!job) return null;
  const isSettled = traceOf(job) && !shown.trouble && shown.job.finished && job.finished;
  if (isSettled) return { job, trace: shown.trace };
  try {
    return { job, trace: parse(JSON.parse(await (await api.trace(job.id)).text())) };
  } catch (error) {
    return { job, trace: traceOf(job), trouble: `Cannot load this job's trace: ${cause(error)}. Trying again.` };
  }
}

const details = new Poller({
  load: loadDetail,
  pauseMs: (tookMs) => Math.min(Math.max(REFRESH_MS, tookMs * TRACE_PAUSE_FACTOR), SLOWEST_TRACE_REFRESH_MS),
  onSlow() {
    const job = overview && candidate();
    if (job) shown = { job, trace: traceOf(job), trouble: "This job's trace is slow to arrive." };
    draw();
  },
  onError(error) {
    if (error.status !== 404 && error.status !== 409) return; // the overview reports an outage
    [shown, missing] = [null, `Cannot show that job: ${error.message}.`];
    draw();
  },
  onValue(value) {
    [shown, missing] = [value, null];
    draw();
  },
});

const ACTIONS = {
  cancel: {
    what: "cancel job",
    async run(id) {
      if (shown?.job.id === id) {
        history.replaceState(null, "", `#job=${id}`); // the card stays on it
        details.now();
      }
      cancelled = await api.cancel(id);
      if (shown?.job.id === id) details.now();
    },
  },
  more: {
    run(list) {
      wanted[list] = Math.min(wanted[list] * 5, MOST_ROWS);
    },
  },
  expand: {
    run(id) {
      if (!trial.expanded.delete(id)) trial.expanded.add(id);
    },
  },
  download: {
    what: "download the trace of job",
    // A plain link could not carry the API key.
    async run(id) {
      const href = URL.createObjectURL(await api.trace(id));
      html("a", { href, download: `tilemul-${id}.trace.json` }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    },
  },
};

function reportFailure(action, key, error) {
  const own = { action, key, text: `Could not ${ACTIONS[action].what} ${format.shortId(key)}: ${cause(error)}.` };
  failure = own;
  setTimeout(() => {
    if (failure === own) failure = null;
    draw();
  }, FAILURE_SHOWN_MS);
}

main.addEventListener("click", async (event) => {
  // By the second click of a double-click, another job's button or a link may lie under the pointer.
  if (event.detail > 1) return event.preventDefault();
  const { action, key } = event.target.closest("button[data-action]")?.dataset ?? {};
  const name = `${action} ${key}`;
  if (!action || pending.has(name)) return;
  pending.add(name);
  failure = null;
  draw();
  try {
    await ACTIONS[action].run(key);
  } catch (error) {
    reportFailure(action, key, error);
  }
  pending.delete(name);
  draw();
  overviews.now();
});

main.addEventListener("input", ({ target }) => {
  if (target.id === "picker") {
    pick(target.value);
    draw();
  }
  if (target.id !== "search") return;
  wanted.search = target.value.trim();
  overviews.now();
});

main.addEventListener("submit", (event) => {
  event.preventDefault();
  const { where, keywords } = event.target.elements;
  trial = { name: picked, where: where.value, keywords: keywords?.value.trim(), expanded: new Set() };
  wanted.tried = picked;
  runTrial(trial);
  draw();
});

unlock.addEventListener("submit", (event) => {
  event.preventDefault();
  api.keepKey(key.value);
  unlock.reset();
  overviews.now();
});

window.addEventListener("hashchange", async () => {
  await details.now();
  document.getElementById("job")?.scrollIntoView({ block: "nearest" });
});

overviews.now();
