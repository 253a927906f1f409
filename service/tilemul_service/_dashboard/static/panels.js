// The page as a function of what the server last said.

import { html } from "./dom.js";
import * as format from "./format.js";
import { colourOf, swatch, tileMap, timeline } from "./trace.js";

export const MOST_ROWS = 1000; // the server's limit for a list
const MOST_CHARACTERS = 160; // of a row's id or metadata, until all of it is asked for

const quiet = (...content) => html("span", { class: "quiet" }, content);
const empty = (...content) => html("p", { class: "empty" }, content);
const code = (text) => html("code", {}, text);
// A long name breaks after its punctuation, before it breaks within a word.
const breakable = (name) => name.split(/(?<=[._/-])/).flatMap((part, index) => (index ? [html("wbr"), part] : part));
// A line may break between numbers, but never within one.
const unbroken = (text, number) => text.split(number).map((part, at) => (at % 2 ? html("span", { class: "whole" }, part) : part));
const shape = (sizes) => unbroken(format.shape(sizes), /([\d,]+)/);
const json = (text) => code(unbroken(text, /(-?\d{1,20}(?:\.\d{1,20})?)/));
const bar = (share, label) => html("progress", { value: share, "aria-label": label });
// Not `disabled`, which would take the focus away.
const button = (action, key, label, pending) =>
  html("button", { "data-action": action, "data-key": key, "aria-disabled": pending?.has(`${action} ${key}`) }, label);
const card = (id, heading, ...content) =>
  html("section", { id, class: "card" }, html("div", { class: "heading" }, heading), content);
const title = (...content) => html("h2", {}, content);

export const badge = (kind, text) => html("span", { class: `badge ${kind}` }, text);

// A column is its heading, its cell as a function of the item, and its classes.
// `least` goes as the screen narrows. On a phone a row's cells wrap, and a `labelled` one repeats its heading.
function table(columns, items, attributesOf) {
  const head = columns.map(([heading, , kind]) => html("th", { scope: "col", class: kind }, heading));
  const row = (item) =>
    html("tr", attributesOf(item), columns.map(([heading, cell, kind]) => html("td", { class: kind, "data-label": heading }, cell(item))));
  const whole = html("table", {}, html("thead", {}, html("tr", {}, head)), html("tbody", {}, items.map(row)));
  return html("div", { class: "scroller" }, whole);
}

function more(list, items, hasMore) {
  if (!hasMore) return null;
  const offer = items.length < MOST_ROWS ? button("more", list, "Show more") : "The command line lists the rest.";
  return html("p", { class: "more quiet" }, offer);
}

// Commands that reach this very server, as the browser does.
const serverUrl = () => new URL(".", location).href.slice(0, -1);
// The key goes in a variable, since other users can read a command's arguments.
const command = (text, hasKey) => html("code", { class: "command" }, hasKey && "TILEMUL_API_KEY=YOUR_KEY ", text);

const shellCommand = (words, hasKey) => command(`tilemul ${words} --url ${format.shellWord(serverUrl())}`, hasKey);

function submitCommand(hasKey) {
  const client = `tilemul.Client('${serverUrl().replace(/['$!]/g, percentEncoded)}')`;
  return command(`python -c "import tilemul; print(${client}.submit([[1, 2]], [[3], [4]]).result())"`, hasKey);
}

const percentEncoded = (character) => `%${character.charCodeAt(0).toString(16)}`;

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
  const cpus = workers.filter((worker) => worker.device === "cpu");
  const threads = cpus.reduce((sum, worker) => sum + worker.threads, 0);
  const gpus = workers.length > cpus.length ? ` and ${format.plural(workers.length - cpus.length, "GPU")}` : "";
  const nodes = new Set(workers.map((worker) => worker.node)).size;
  const lookups = cache.hits + cache.misses;
  const [hits, misses] = [format.plural(cache.hits, "hit"), format.plural(cache.misses, "miss", "misses")];
  return html(
    "div",
    { id: "summary" },
    stat("worker-count", "Workers", format.count(workers.length),
      `${format.plural(threads, "thread")}${gpus} on ${format.plural(nodes, "node")}`),
    stat("job-count", "Running jobs", format.count(running_jobs), `${format.count(queued_jobs)} queued`),
    stat("cache-use", "Cache use", format.bytes(cache.bytes),
      `of ${format.bytes(cache.budget_bytes)}, in ${format.plural(cache.entries, "shard")}`,
      cache.bytes / (cache.budget_bytes || 1)),
    stat("hit-rate", "Hit rate", lookups ? format.percent(cache.hits / lookups) : "–",
      lookups ? `${hits}, ${misses}, ${format.count(cache.evictions)} evicted` : "nothing looked up yet",
      cache.hits / (lookups || 1)),
  );
}

const label = (name, id) => (name ? breakable(name) : id ? code(format.shortId(id)) : quiet("inline"));

function operands(job) {
  const side = (id, name, isTransposed) =>
    html("span", { title: id }, label(name, id), isTransposed && quiet(".T"));
  return [side(job.a_id, job.a_name, job.transpose_a), quiet(" @ "), side(job.b_id, job.b_name, job.transpose_b)];
}

function result({ outputs, stored, out }) {
  const { shape: sizes, dtype } = outputs.result ?? outputs.values;
  return [shape(sizes), quiet(`${outputs.result?.sparse ? " sparse" : ""} ${dtype}`, !outputs.result && ", top\u2011k", stored && ` as ${stored.name}`),
    out && [quiet(" at "), breakable(out)]].flat();
}

const traffic = ({ tiles, tiles_done, read_bytes, written_bytes }) =>
  `${format.count(tiles_done)} of ${format.plural(tiles, "tile")} done. ` +
  `The workers read ${format.bytes(read_bytes)} and wrote ${format.bytes(written_bytes)}.`;

function progress(job) {
  if (!job.finished) return [bar(job.progress, "Progress"), quiet(format.percent(job.progress))];
  const seconds = (new Date(job.finished) - new Date(job.started ?? job.created)) / 1e3;
  return quiet(job.state === "succeeded" ? "in " : "after ", format.duration(seconds));
}

const cancelButton = (job, pending) => !job.finished && button("cancel", job.id, "Cancel", pending);

function jobDetail({ job, trace, trouble, isChosen }, { pending }) {
  const heading = [
    title("Job ", html("code", { title: job.id }, format.shortId(job.id))),
    badge(job.state, job.finished ? job.state : `${job.state}, ${format.percent(job.progress)}`),
    html("span", { class: "product" }, operands(job), quiet(" → "), result(job)),
    html(
      "span",
      { class: "actions" },
      isChosen && html("a", { href: "#" }, "Follow the latest"),
      button("download", job.id, "Download trace", pending),
      cancelButton(job, pending),
    ),
  ];
  const nothing = job.finished ? "This job ended without computing anything." : "Waiting for its turn.";
  return card(
    "job",
    heading,
    job.state === "failed" && html("p", { class: "notice bad" }, job.error.detail),
    job.streamed && html("p", { class: "empty", id: "traffic" }, traffic(job.streamed)),
    trace && (trace.spans.length ? html("div", { class: "figures" }, tileMap(trace), timeline(trace)) : empty(nothing)),
    trouble && html("p", { class: "notice" }, trouble),
  );
}

function jobList({ jobs, more_jobs }, shownId, { pending, hasKey }) {
  const columns = [
    ["Job", (job) => html("a", { href: `#job=${job.id}`, title: job.id }, code(format.shortId(job.id)))],
    ["State", (job) => badge(job.state, job.state)],
    ["Operands", operands, "name"],
    ["Result", result, "name labelled"],
    ["Submitted", (job) => format.moment(job.created), "least"],
    ["Progress", progress],
    ["", (job) => cancelButton(job, pending), "number action"],
  ];
  const content = jobs.length
    ? table(columns, jobs, (job) => ({ "data-key": job.id, "aria-current": job.id === shownId }))
    : empty("No jobs yet. To start one:", submitCommand(hasKey));
  return card("jobs", title("Jobs"), content, more("jobs", jobs, more_jobs));
}

function matrixType({ dtype, sparse, bits, group_size }) {
  if (!bits) return [dtype, sparse && quiet(" sparse")];
  return [`${bits} bits`, quiet(group_size ? ` in groups of ${group_size}` : " in whole rows")];
}

function matrixList({ matrices, more_matrices, matrix_count, matrix_bytes }, { search, hasKey }) {
  const columns = [
    ["Name", (matrix) => label(matrix.name, matrix.id), "name"],
    ["Shape", (matrix) => shape(matrix.shape)],
    ["Type", matrixType],
    ["Size", (matrix) => format.bytes(matrix.nbytes), "number"],
  ];
  if (!matrix_count && !search) {
    const hint = shellCommand("put weights.npy --name weights", hasKey);
    return card("matrices", title("Stored matrices"), empty("Nothing is stored yet. To store a file:", hint));
  }
  const heading = [
    title("Stored matrices"),
    quiet(`${format.plural(matrix_count, "matrix", "matrices")}, ${format.bytes(matrix_bytes)} in all`),
    html("input", { id: "search", type: "search", value: search, placeholder: "Search", "aria-label": "Search matrices" }),
  ];
  const content = matrices.length
    ? table(columns, matrices, (matrix) => ({ "data-key": matrix.name ?? matrix.id, title: matrix.id }))
    : empty("No name matches.");
  return card("matrices", heading, content, more("matrices", matrices, more_matrices));
}

function trialResult({ name, keywords, expanded, result }) {
  if (!result) return html("p", { class: "verdict quiet" }, "Trying…");
  const { count, rows, error } = result;
  if (error) return html("p", { class: "notice bad" }, `Cannot try that ${keywords ? "search" : "filter"}: ${error}.`);
  const value = (field) => (row) => {
    const [whole, key] = [row[field], `${field} ${row.id}`];
    const start = format.beginning(whole, MOST_CHARACTERS);
    if (start === whole) return json(whole);
    return expanded.has(key)
      ? [code(whole), " ", button("expand", key, "Show less")]
      : [json(`${start}…`), " ", button("expand", key, "Show all")];
  };
  const columns = [
    ["Id", value("id"), "name"],
    ...(keywords ? [["Score", ({ score }) => score.toPrecision(4), "number labelled"]] : []),
    ["Metadata", value("metadata"), "name"],
  ];
  const verdict = `${format.plural(count, "row")} of ${name} ${count === 1 ? "matches" : "match"}.`;
  const found = rows.length ? ` The best ${rows.length} by keywords:` : " None has any of those words.";
  const remark = keywords ? count > 0 && found : count > rows.length && ` The first ${rows.length}:`;
  return [
    html("p", { class: "verdict" }, verdict, remark && quiet(remark)),
    rows.length > 0 && table(columns, rows, (row) => ({ "data-key": row.id })),
  ];
}

function collectionList({ collections, more_collections, collection_names, text_collections }, view) {
  const { picked, trial, hasKey } = view;
  if (!collections.length) {
    const hint = shellCommand("collections load vectors.npy --name docs", hasKey);
    const offer = "No collections yet. A collection holds vectors that change, with ids and metadata. To make one:";
    return card("collections", title("Collections"), empty(offer, hint));
  }
  const vectors = ({ dim, dtype, metric }) => (dim ? [format.count(dim), quiet(` ${dtype}, ${metric}`)] : "none");
  const hasText = text_collections.includes(picked);
  const columns = [
    ["Name", ({ name }) => breakable(name), "name"],
    ["Vectors", vectors, "labelled"],
    ["Rows", ({ rows }) => format.count(rows), "number labelled"],
    ["Size", ({ bytes }) => format.bytes(bytes), "number"],
    ["Segments", ({ segments }) => format.count(segments), "number labelled"],
  ];
  const choices = collection_names.map((name) => html("option", { "data-key": name }, name));
  const example = '{"year": {"$gte": 2020}}';
  return card(
    "collections",
    title("Collections"),
    table(columns, collections, ({ name }) => ({ "data-key": name })),
    more("collections", collections, more_collections),
    html(
      "form",
      { id: "filter" },
      html("select", { id: "picker", "aria-label": "Collection" }, choices),
      hasText && html("input", { id: "keywords", placeholder: "Keywords", "aria-label": "Keywords" }),
      html("input", { name: "where", placeholder: example, "aria-label": "Filter", spellcheck: "false" }),
      html("button", {}, hasText ? "Search" : "Try filter"),
    ),
    html("div", { id: "trial", "aria-live": "polite" }, trial && trialResult(trial)),
  );
}

function workerList({ workers, unused_gpus }) {
  const columns = [
    ["Name", (worker) => [swatch(colourOf(worker.name)), worker.name]],
    ["Node", (worker) => html("code", { title: worker.node }, worker.node.slice(0, 8)), "labelled"],
    ["Kernels", (worker) => html("span", { title: worker.kernels.join(", ") }, worker.kernels[0])],
    ...(workers.some((worker) => worker.device !== "cpu") ? [["Device", (worker) => worker.device]] : []),
    ["PID", (worker) => String(worker.pid), "number labelled"],
    ["Threads", (worker) => String(worker.threads), "number labelled"],
  ];
  const content = workers.length
    ? table(columns, workers, (worker) => ({ "data-key": worker.name }))
    : empty("No worker is running.");
  return card("workers", title("Workers"), content, ...unused_gpus.map((refusal) => html("p", {}, quiet(refusal))));
}

// `view` is what only the page knows: the actions under way, the search, the filter tried, and whether it holds a key.
export const panels = (overview, shown, view) => [
  summary(overview),
  shown && jobDetail(shown, view),
  jobList(overview, shown?.job.id, view),
  collectionList(overview, view),
  html("div", { id: "inventory" }, matrixList(overview, view), workerList(overview)),
];
