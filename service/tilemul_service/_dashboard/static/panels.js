// The page as a function of what the server last said.

import { html } from "./dom.js";
import * as format from "./format.js";
import { colourOf, swatch, tileMap, timeline } from "./trace.js";

export const MOST_ROWS = 1000; // the server's limit for a list

const quiet = (...content) => html("span", { class: "quiet" }, content);
const empty = (...content) => html("p", { class: "empty" }, content);
const code = (text) => html("code", {}, text);
const bar = (share, label) => html("progress", { value: share, "aria-label": label });
const button = (action, key, label) => html("button", { "data-action": action, "data-key": key }, label);
const card = (id, heading, ...content) =>
  html("section", { id, class: "card" }, html("div", { class: "heading" }, heading), content);
const title = (...content) => html("h2", {}, content);

export const badge = (kind, text) => html("span", { class: `badge ${kind}` }, text);

// A column is its heading, its cell as a function of the item, and its class: `minor` goes on narrow screens.
function table(columns, items, attributesOf) {
  const head = columns.map(([heading, , kind]) => html("th", { scope: "col", class: kind }, heading));
  const row = (item) =>
    html("tr", attributesOf(item), columns.map(([, cell, kind]) => html("td", { class: kind }, cell(item))));
  const whole = html("table", {}, html("thead", {}, html("tr", {}, head)), html("tbody", {}, items.map(row)));
  return html("div", { class: "scroller" }, whole);
}

function more(list, items, hasMore) {
  if (!hasMore) return null;
  const offer = items.length < MOST_ROWS ? button("more", list, "Show more") : "The command line lists the rest.";
  return html("p", { class: "more quiet" }, offer);
}

function summary({ workers, cache, running_jobs, queued_jobs }) {
  const stat = (id, label, value, note, share) =>
    html(
      "section",
      { id, class: "card stat" },
      html("h2", {}, label),
      html("strong", {}, value),
      share != null && bar(share, label),
      quiet(note),
    );
  const threads = workers.reduce((sum, worker) => sum + worker.threads, 0);
  const nodes = new Set(workers.map((worker) => worker.node)).size;
  const lookups = cache.hits + cache.misses;
  const [hits, misses] = [format.plural(cache.hits, "hit"), format.plural(cache.misses, "miss", "misses")];
  return html(
    "div",
    { id: "summary" },
    stat("worker-count", "Workers", format.count(workers.length),
      `${format.plural(threads, "thread")} on ${format.plural(nodes, "node")}`),
    stat("job-count", "Running jobs", format.count(running_jobs), `${format.count(queued_jobs)} queued`),
    stat("cache-use", "Cache use", format.bytes(cache.bytes),
      `of ${format.bytes(cache.budget_bytes)}, in ${format.plural(cache.entries, "shard")}`,
      cache.bytes / (cache.budget_bytes || 1)),
    stat("hit-rate", "Hit rate", lookups ? format.percent(cache.hits / lookups) : "–",
      lookups ? `${hits}, ${misses}, ${format.count(cache.evictions)} evicted` : "nothing looked up yet",
      cache.hits / (lookups || 1)),
  );
}

function operands(job, matrices) {
  const name = (id) => (id ? (matrices.find((matrix) => matrix.id === id)?.name ?? format.shortId(id)) : quiet("inline"));
  return [name(job.a_id), quiet(" @ "), name(job.b_id)];
}

function result({ outputs, stored }) {
  const { shape, dtype } = outputs.result ?? outputs.values;
  return [format.shape(shape), quiet(` ${dtype}`, !outputs.result && ", top\u2011k", stored && ` as ${stored.name}`)];
}

function progress(job) {
  if (!job.finished) return [bar(job.progress, "Progress"), quiet(format.percent(job.progress))];
  const seconds = (new Date(job.finished) - new Date(job.started ?? job.created)) / 1e3;
  return quiet(job.state === "succeeded" ? "in " : "after ", format.duration(seconds));
}

const cancelButton = (job) => !job.finished && button("cancel", job.id, "Cancel");

function jobDetail({ job, trace, isChosen }, matrices) {
  const heading = [
    title("Job ", html("code", { title: job.id }, format.shortId(job.id))),
    badge(job.state, job.finished ? job.state : `${job.state}, ${format.percent(job.progress)}`),
    html("span", { class: "product" }, operands(job, matrices), quiet(" → "), result(job)),
    html(
      "span",
      { class: "actions" },
      isChosen && html("a", { href: "#" }, "Follow the latest"),
      button("download", job.id, "Download trace"),
      cancelButton(job),
    ),
  ];
  const nothing = job.finished ? "This job ended without computing anything." : "Waiting for its turn.";
  return card(
    "job",
    heading,
    job.state === "failed" && html("p", { class: "notice bad" }, job.error.detail),
    trace.spans.length ? html("div", { class: "figures" }, tileMap(trace), timeline(trace)) : empty(nothing),
  );
}

function jobList({ jobs, more_jobs, matrices }, shownId) {
  const columns = [
    ["Job", (job) => html("a", { href: `#job=${job.id}`, title: job.id }, code(format.shortId(job.id)))],
    ["State", (job) => badge(job.state, job.state)],
    ["Operands", (job) => operands(job, matrices), "minor name"],
    ["Result", result, "minor name"],
    ["Submitted", (job) => format.moment(job.created), "minor"],
    ["Progress", progress],
    ["", cancelButton, "number"],
  ];
  const content = jobs.length
    ? table(columns, jobs, (job) => ({ "data-key": job.id, "aria-current": job.id === shownId }))
    : empty("No jobs yet. Start one with ", code("tm.submit(a, b)"), ".");
  return card("jobs", title("Jobs"), content, more("jobs", jobs, more_jobs));
}

function matrixList({ matrices, more_matrices }) {
  const columns = [
    ["Name", (matrix) => matrix.name ?? quiet(code(format.shortId(matrix.id))), "name"],
    ["Shape", (matrix) => format.shape(matrix.shape)],
    ["Type", (matrix) => [matrix.dtype, matrix.sparse && quiet(" sparse")], "minor"],
    ["Size", (matrix) => format.bytes(matrix.nbytes), "number"],
  ];
  const content = matrices.length
    ? table(columns, matrices, (matrix) => ({ "data-key": matrix.name ?? matrix.id, title: matrix.id }))
    : empty("Nothing is stored yet. Store a matrix with ", code("tilemul put"), ".");
  return card("matrices", title("Stored matrices"), content, more("matrices", matrices, more_matrices));
}

function workerList({ workers }) {
  const columns = [
    ["Name", (worker) => [swatch(colourOf(worker.name)), worker.name]],
    ["Node", (worker) => html("code", { title: worker.node }, worker.node.slice(0, 8)), "minor"],
    ["Kernels", (worker) => html("span", { title: worker.kernels.join(", ") }, worker.kernels[0])],
    ["PID", (worker) => String(worker.pid), "number"],
    ["Threads", (worker) => String(worker.threads), "number"],
  ];
  const content = workers.length
    ? table(columns, workers, (worker) => ({ "data-key": worker.name }))
    : empty("No worker is running.");
  return card("workers", title("Workers"), content);
}

export const panels = (overview, shown) => [
  summary(overview),
  shown && jobDetail(shown, overview.matrices),
  jobList(overview, shown?.job.id),
  html("div", { id: "inventory" }, matrixList(overview), workerList(overview)),
];
