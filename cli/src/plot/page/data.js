"use strict";
// The recording, and the words for it. Its text only ever enters the page as a text node.

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const PALETTE = ["#3b76c4", "#ef8a34", "#3fa46a", "#d6504f", "#8d6bc4",
  "#2fb1bd", "#dfb72c", "#dc7fb7", "#94674d", "#93b73c"];
const SIZE_PALETTE = ["#d6504f", "#ef8a34", "#dfb72c", "#5cb87a", "#2f9fbd", "#3b62b4"];
const MIB = 2 ** 20;

const count = (number) => number.toLocaleString("en-US");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const highest = (steps) => steps.reduce((most, [, bytes]) => Math.max(most, bytes), 0);
const when = (slot) => (slot ? `event ${count(slot - 1)}` : "the start");

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${+(bytes / 1024 ** power).toPrecision(4)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function element(tag, children = [], className = "") {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

/** A colour of the palettes as it is, or one that the style sheet names, as it is in this scheme. */
function paint(colour) {
  return colour.startsWith("--") ? getComputedStyle(document.body).getPropertyValue(colour).trim() : colour;
}

function decode({ values, back }) {
  let known = 0;
  return back.map((distance) => values[distance ? known - distance : known++]);
}

const blocks = (() => {
  let slot = 0;
  const { startGap, life, bytes, stream, holder } = data.blocks;
  const start = startGap.map((gap) => (slot += gap));
  const end = life.map((slots, block) => start[block] + slots);
  return { start, end, bytes: decode(bytes), stream: decode(stream), holder: decode(holder) };
})();
const backdrops = data.blocks.holder.values.filter((holder) => holder.backdrop);
/** The blocks from the back to the front: segments, graph memory, and buffers. */
const paintOrder = ["segment", "graph", null].flatMap((layer) =>
  [...blocks.holder.keys()].filter((block) => blocks.holder[block].backdrop === layer));

/** A curve's key also names its colour, and its figure in a moment. */
const curves = Object.entries({
  live: "live",
  needed: "live or held for graphs",
  reserved: "reserved by cupool",
  recorded: `reserved by ${data.allocator}`,
}).map(([key, name]) => ({ key, name, colour: `--${key}`, steps: data.curves[key] }))
  .filter(({ steps }) => steps.length);
const hasCurve = (key) => curves.some((curve) => curve.key === key);

/** The moments that have a line on the charts. A failure lies between two slots. */
const marks = [
  ...data.refusals.map((moment) => ({ moment, at: moment.slot + 1, name: "failure", colour: "--failure" })),
  { moment: data.peak, at: data.peak.slot + 0.5, name: "peak", colour: "--ink" },
].filter(() => data.hasHistory);

/** Gives each block a height above the bottom of the map, closing the gaps that none ever uses. */
function makeLayout(column) {
  const offset = decode(column).map((units) => units * column.unit);
  const bottom = new Float64Array(offset.length);
  let [reach, skipped] = [0, 0];
  for (const block of [...offset.keys()].sort((a, b) => offset[a] - offset[b])) {
    skipped += Math.max(0, offset[block] - reach);
    bottom[block] = offset[block] - skipped;
    reach = Math.max(reach, offset[block] + blocks.bytes[block]);
  }
  const address = (block) => `0x${(BigInt(column.base) + BigInt(offset[block])).toString(16)}`;
  const end = [...blocks.end];
  for (const [block, slot] of column.earlyEnds ?? []) end[block] = slot;
  return { bottom, end, address, height: Math.max(1, reach - skipped) };
}

const layouts = {
  recorded: makeLayout(data.blocks.recorded),
  ...(data.hasHistory && { placed: makeLayout(data.blocks.placed) }),
};
/** All of the map. The placements share it, so that they can be compared. */
const whole = {
  from: data.firstSlot,
  to: Math.max(data.slots, data.firstSlot + 1),
  low: 0,
  high: Math.max(...Object.values(layouts).map(({ height }) => height)),
};

/** Colours the groups that cover most of the map, and greys the rest. */
function makeGroups(keys, name) {
  const areas = new Map();
  keys.forEach((key, block) => {
    const area = blocks.bytes[block] * (blocks.end[block] - blocks.start[block]);
    if (!blocks.holder[block].backdrop) areas.set(key, (areas.get(key) ?? 0) + area);
  });
  const top = [...areas.keys()].sort((a, b) => areas.get(b) - areas.get(a)).slice(0, PALETTE.length);
  const legend = top.map((key, rank) => ({ name: name(key), colour: PALETTE[rank] }));
  if (areas.size > top.length) legend.push({ name: `${count(areas.size - top.length)} more`, colour: "--other" });
  return { legend, group: keys.map((key) => (top.includes(key) ? top.indexOf(key) : top.length)) };
}

function makeSizeGroups() {
  const bounds = [1, 4, 16, 64, 256].map((mib) => mib * MIB);
  const names = [`under ${size(bounds[0])}`, ...bounds.map((bound) => `from ${size(bound)}`)];
  return {
    legend: names.map((name, rank) => ({ name, colour: SIZE_PALETTE[rank] })),
    group: blocks.bytes.map((bytes) => bounds.filter((bound) => bytes >= bound).length),
  };
}

/** The legend, and each block's place in it. What lies behind the buffers has colours of its own. */
function makeColouring(choice) {
  const { legend, group } = {
    label: () => makeGroups(blocks.holder, (holder) => holder.name),
    stream: () => makeGroups(blocks.stream, (stream) => `stream ${data.streams[stream]}`),
    size: makeSizeGroups,
  }[choice]();
  return {
    legend: [...legend, ...backdrops.map(({ name, backdrop }) => ({ name, colour: `--${backdrop}` }))],
    group: blocks.holder.map((it, block) => (it.backdrop ? legend.length + backdrops.indexOf(it) : group[block])),
  };
}

