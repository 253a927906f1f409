// Draws a job's trace: where its tiles lie in the result, and when each lane did what.
// All rectangles of one colour are one path, so a job of many thousand tiles is still a few elements.

import { html, svg } from "./dom.js";
import * as format from "./format.js";

const WORKER_COLOURS = 8;
const MAP = { width: 320, height: 220, least: 70 };
// Outlines would hide shapes that are thinner, or more, than this.
const OUTLINED = { leastPixels: 3, mostBars: 100 };
const TIMELINE_WIDTH = 1000;
const STAGES = ["restart", "queue", "load", "plan", "pack", "wait", "tile", "unpack", "store"];
const LABELS = { restart: "until the server restarted", wait: "wait for a worker" };
const MOST_SWATCHES = 4;

// A worker keeps its colour in every job and table. Their names end in consecutive numbers.
export function colourOf(lane) {
  const number = lane.match(/\d+$/);
  return number ? `worker-${number[0] % WORKER_COLOURS}` : "in-service";
}

export const swatch = (colour) => html("span", { class: `swatch ${colour}` });

const byName = ([a], [b]) => a.localeCompare(b, "en", { numeric: true });
const byLane = (spans) => [...Map.groupBy(spans, (span) => span.lane)].sort(byName);
const greatest = (items, value, least) => items.reduce((most, item) => Math.max(most, value(item)), least);
const box = (x, y, width, height) => `M${x} ${y}h${width}v${height}h${-width}z`;

export function parse({ traceEvents, otherData }) {
  const spans = traceEvents
    .filter((event) => event.ph === "X")
    .map(({ name, ts, dur, args }) => ({ ...args, stage: name, start: ts / 1e6, seconds: dur / 1e6 }));
  const tiles = spans.filter((span) => span.stage === "tile");
  const [rows, columns] = otherData?.plane ?? [1, 1];
  return {
    spans,
    tiles,
    planned: otherData?.tiles, // a job that an earlier release ran has no such count
    rows: greatest(tiles, (tile) => tile.extent[1], rows || 1),
    columns: greatest(tiles, (tile) => tile.extent[3], columns || 1),
    seconds: greatest(spans, (span) => span.start + span.seconds, 1e-6),
  };
}

const figure = (id, caption, note, ...content) =>
  html("figure", { id }, html("figcaption", {}, caption, html("span", { class: "quiet" }, note)), content);

const legend = (entries) =>
  html(
    "ul",
    { class: "legend" },
    entries.map(([colours, name, note]) => html("li", {}, colours.map(swatch), name, html("span", { class: "quiet" }, note))),
  );

export function tileMap({ tiles, planned, rows, columns }) {
  // True to shape, unless that would leave a sliver.
  const scale = Math.min(MAP.width / columns, MAP.height / rows);
  const [width, height] = [columns, rows].map((size) => Math.max(size * scale, MAP.least));
  const lanes = byLane(tiles);
  const outline = ({ extent: [top, bottom, left, right] }) => box(left, top, right - left, bottom - top);
  const isThick = ({ extent: [top, bottom, left, right] }) =>
    Math.min(((bottom - top) / rows) * height, ((right - left) / columns) * width) >= OUTLINED.leastPixels;
  const drawing = svg(
    "svg",
    {
      width,
      height,
      viewBox: `0 0 ${columns} ${rows}`,
      preserveAspectRatio: "none",
      class: tiles.some(isThick) && "outlined",
      role: "img",
      "aria-label": `${format.plural(tiles.length, "tile")} done`,
    },
    lanes.map(([lane, own]) => svg("path", { class: colourOf(lane), d: own.map(outline).join("") }, svg("title", {}, lane))),
  );
  const shares = lanes.map(([lane, own]) => [[colourOf(lane)], lane, format.count(own.length)]);
  const total = planned ? ` of ${format.count(Math.max(planned, tiles.length))}` : "";
  return figure("tiles", "Tiles", `${format.count(tiles.length)}${total} done`, drawing, legend(shares));
}

export function timeline({ spans, tiles, seconds }) {
  const scale = TIMELINE_WIDTH / seconds;
  const bar = (span) => box(span.start * scale, 0, Math.max(span.seconds * scale, 1), 1);
  const busy = (own) => format.duration(own.reduce((sum, span) => sum + span.seconds, 0));
  const track = (lane, own) =>
    svg(
      "svg",
      {
        viewBox: `0 0 ${TIMELINE_WIDTH} 1`,
        preserveAspectRatio: "none",
        class: lane !== "service" && own.length <= OUTLINED.mostBars && "outlined",
        role: "img",
        "aria-label": lane,
      },
      [...Map.groupBy(own, (span) => span.stage)].map(([stage, same]) =>
        svg(
          "path",
          { class: stage === "tile" ? colourOf(lane) : stage, d: same.map(bar).join("") },
          svg("title", {}, `${stage}: ${busy(same)} in ${format.plural(same.length, "span")}`),
        ),
      ),
    );
  const ticks = [0, 0.5, 1].map((share) => html("span", {}, share ? format.duration(share * seconds) : "0"));
  const lanes = html(
    "div",
    { class: "lanes" },
    byLane(spans).map(([lane, own]) => [html("span", {}, lane), track(lane, own)]),
    html("div", { class: "axis quiet" }, ticks),
  );
  const stages = Map.groupBy(spans, (span) => span.stage);
  const tileColours = [...new Set(byLane(tiles).map(([lane]) => colourOf(lane)))].slice(0, MOST_SWATCHES);
  const entry = (stage) => [stage === "tile" ? tileColours : [stage], LABELS[stage] ?? stage, busy(stages.get(stage))];
  const totals = STAGES.filter((stage) => stages.has(stage)).map(entry);
  return figure("timeline", "Timeline", format.duration(seconds), lanes, legend(totals));
}
