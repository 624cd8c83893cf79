// Fills in the page, and connects its controls.

function legendItem({ name, colour }) {
  const swatch = element("span", [], "swatch");
  swatch.style.background = colour.startsWith("--") ? `var(${colour})` : colour;
  return element("li", [swatch, name]);
}

function writeHeader() {
  document.title = `${data.file} · cupool plot`;
  $("file").textContent = data.file;
  $("summary").textContent = [
    data.hasHistory ? plural(data.events, "event") : "no history",
    plural(data.streams.length, "stream"),
    data.hasHistory && data.inherited && `${plural(data.inherited, "block")} from before the recording`,
    data.failures && plural(data.failures, "failed allocation"),
    data.hasHistory && data.budget === null && "cupool replayed it with no budget",
  ].filter(Boolean).join(" · ");
  const figures = curves.map(({ key, name, steps }) => data.hasHistory
    ? { title: `Peak ${name}`, bytes: highest(steps), key }
    : { title: name[0].toUpperCase() + name.slice(1), bytes: data.peak[key], key });
  const least = figures.findLast(({ key }) => key === "live" || key === "needed")?.bytes;
  const budget = data.budget === null ? [] : [{ title: "Budget", bytes: data.budget, name: "budget", colour: "--quiet" }];
  for (const { title, bytes, key } of [...figures, ...budget]) {
    const ratio = key === "live" || key === "needed" || !least ? "" : `${(bytes / least).toFixed(2)}×`;
    const value = element("dd", [size(bytes), element("span", [ratio], "quiet")]);
    $("figures").append(element("div", [element("dt", [title]), value]));
  }
  $("curve-legend").append(...[...curves, ...budget].map(legendItem));
  const omitted = data.allBlocks - blocks.start.length;
  $("omitted").hidden = !omitted;
  $("omitted").textContent = `The map leaves out the ${count(omitted)} smallest and briefest of ` +
    `${count(data.allBlocks)} blocks. The curves and the tables count them all.`;
}

function offerFailures() {
  const { refusals, failures } = data;
  // The first and the last are kept, and any in between are only counted.
  const ordinal = (index) => (index < refusals.length / 2 ? index + 1 : failures - refusals.length + index + 1);
  $("refusal").append(...refusals.map((_, index) => new Option(`${count(ordinal(index))} of ${count(failures)}`, index)));
  $("refusal").value = refusals.length - 1;
  $("failure-menu").hidden = refusals.length < 2;
  $("refusal").onchange = () => writeFailure(refusals[$("refusal").value]);
  $("refusal").onchange();
}

function chooseColouring() {
  state.colouring = makeColouring($("colour").value);
  $("map-legend").replaceChildren(...state.colouring.legend.map(legendItem));
}

/** Why a placement's blocks can lie above a reserved figure. A log has only cupool's figure. */
function explainHeight(isPlaced) {
  const isRecorded = !isPlaced && hasCurve("recorded");
  const [top, reserved] = [state.layout.height, highest(data.curves[isRecorded ? "recorded" : "reserved"])];
  if (top <= reserved) return "";
  const start = `The blocks reach ${size(top)}, above the ${size(reserved)} that ${isRecorded ? data.allocator : "cupool"} reserved.`;
  if (isPlaced) {
    return `${start} The map shows addresses, not memory: a block that fits no hole gets a view, in which pages ` +
      "that are free lower down are mapped a second time.";
  }
  return isRecorded
    ? `${start} The map shows addresses, not memory: what went back to the driver came again at other addresses.`
    : `${start} These are the addresses that the recorded allocator used. The recording does not say how much it reserved.`;
}

function chooseLayout() {
  state.layout = layouts[$("layout").value];
  $("above").textContent = explainHeight($("layout").value === "placed");
  $("above").hidden = !$("above").textContent;
}

writeHeader();
if (data.refusals.length) offerFailures();
writeMoment($("at-peak"), data.hasHistory ? `At the peak, at ${when(data.peak.slot)}` : "In the snapshot", data.peak);
$("no-history").hidden = data.hasHistory;
for (const id of ["timeline", "layout-menu", "earlier", "later"]) $(id).hidden = !data.hasHistory;
const hasLines = data.blocks.holder.values.some(({ name, backdrop }) => name && !backdrop);
if (!hasLines) $("colour").options[0].remove();
$("colour").value = hasLines ? "label" : data.streams.length > 1 ? "stream" : "size";
$("layout").value = data.hasHistory ? "placed" : "recorded";
chooseColouring();
chooseLayout();
show(whole);

for (const [id, choose] of [["colour", chooseColouring], ["layout", chooseLayout]]) {
  $(id).onchange = () => {
    choose();
    drawMap();
  };
}
$("zoom-in").onclick = () => zoomBy(0.5);
$("zoom-out").onclick = () => zoomBy(2);
$("earlier").onclick = () => pan(-1, 0);
$("later").onclick = () => pan(1, 0);
$("higher").onclick = () => pan(0, -1);
$("lower").onclick = () => pan(0, 1);
$("reset").onclick = () => show(whole);
window.onresize = () => show(state.view);
matchMedia("(prefers-color-scheme: dark)").onchange = draw;
document.onpointerdown = ({ target }) => target.tagName === "CANVAS" || hideTip();
listen($("curves"));
listen($("map"));
