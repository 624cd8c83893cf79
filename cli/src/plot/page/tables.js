// The words and tables for the peak and for a failed allocation.

const row = (cells, className, tag = "td") => element("tr", cells.map((cell) => element(tag, [cell].flat())), className);
const table = (titles, rows, className) =>
  element("table", [element("thead", [row(titles, "", "th")]), element("tbody", rows)], className);

function stackList(frames, own) {
  return element("ol", frames.map((frame) => element("li", [frame], frame === own ? "own" : "")), "stack");
}

function failureTitle({ request, slot }) {
  const amount = request.bytes === null ? "An allocation" : `An allocation of ${size(request.bytes)}`;
  return `${amount} failed${data.hasHistory ? ` ${slot ? "after" : "at"} ${when(slot)}` : ""}`;
}

/** What there was when an allocation failed, as sentences. */
function failureFacts({ request, live, needed, recorded }) {
  const free = Math.max(0, recorded - needed);
  return [
    request.stream !== null && `It was on stream ${request.stream}.`,
    `${size(live)} was live${needed > live ? `, and ${size(needed - live)} more was held for graphs` : ""}.`,
    recorded !== null && `PyTorch had reserved ${size(recorded)}, with ${size(free)} of it free.`,
    request.deviceFree > 0 && `The device had ${size(request.deviceFree)} free.`,
    recorded !== null && request.bytes !== null && request.bytes <= free &&
      "So the bytes were there, but in pieces or on other streams.",
  ].filter(Boolean).join(" ");
}

/** Has the map pick out a holder's blocks while its row is under the mouse or has the focus. */
function linkToMap(node, moment, holder) {
  const isPicked = (block) => blocks.start[block] <= moment.slot && moment.slot < blocks.end[block] &&
    blocks.holder[block].name === holder.name &&
    (holder.name !== "" || (blocks.bytes[block] === holder.size && blocks.stream[block] === holder.stream));
  for (const type of ["pointerenter", "pointerleave", "focusin", "focusout"]) {
    node.addEventListener(type, ({ pointerType = "mouse" }) => {
      if (pointerType !== "mouse") return;
      state.isPicked = ["pointerenter", "focusin"].includes(type) ? isPicked : null;
      drawMap();
    });
  }
}

function holdersTable(moment) {
  const figures = (name, { count: blockCount, bytes }, className) => {
    const share = `${((100 * bytes) / moment.needed).toFixed(1)}%`;
    const bar = element("span", [], "share");
    bar.style.setProperty("--share", share);
    return row([name, blockCount ? count(blockCount) : "", size(bytes), [share, bar]], className);
  };
  const remainder = (rest, className) => (rest.rows ? [figures(`${count(rest.rows)} more`, rest, className)] : []);
  const alike = (group) => `Blocks of ${size(group.size)} on stream ${data.streams[group.stream]}`;
  const holderRows = (holder) => {
    const part = (group) => figures(group.stack.length
      ? element("details", [element("summary", [group.stack[0]]), stackList(group.stack.slice(1), holder.name)])
      : alike(group), group, "part");
    const parts = holder.parts ? [...holder.parts.map(part), ...remainder(holder.rest, "part")] : [];
    const name = holder.parts ? element("button", [holder.name]) : element("div", [alike(holder)]);
    const setOpen = (isOpen) => {
      name.setAttribute("aria-expanded", isOpen);
      parts.forEach((it) => (it.hidden = !isOpen));
    };
    if (holder.parts) {
      setOpen(false);
      name.onclick = () => setOpen(parts[0].hidden);
      parts[0].querySelector("details")?.setAttribute("open", "");
    } else {
      name.tabIndex = 0;
    }
    const head = figures(name, holder, "holder");
    linkToMap(head, moment, holder);
    return [head, ...parts];
  };
  const idle = moment.needed - moment.live;
  return table(["Holder", "Blocks", "Bytes", "Share"], [
    ...(idle > 0 ? [figures("Held for graphs, with no buffer in it", { bytes: idle })] : []),
    ...moment.holders.flatMap(holderRows),
    ...remainder(moment.rest, "rest"),
  ], "holders");
}

function streamsTable(moment) {
  const columns = [
    ["live", "Live", true],
    ["graphs", "Held for graphs", moment.needed > moment.live],
    ["recorded", "Free in PyTorch", hasCurve("recorded")],
    ["reserved", "Free in cupool", hasCurve("reserved")],
  ].filter(([, , isShown]) => isShown);
  const unowned = hasCurve("reserved") && moment.unowned ? [{ name: "Any stream", reserved: moment.unowned }] : [];
  const cells = (stream) => [stream.name, ...columns.map(([key]) => (key in stream ? size(stream[key]) : ""))];
  const rows = [...moment.streams, ...unowned].map((stream) => row(cells(stream)));
  return table(["Stream", ...columns.map(([, title]) => title)], rows, "streams");
}

function writeMoment(section, title, moment) {
  const idle = moment.needed > moment.live ? `, and ${size(moment.needed - moment.live)} more held for graphs` : "";
  section.hidden = false;
  section.replaceChildren(element("h2", [`${title}: ${size(moment.live)} live${idle}`]), holdersTable(moment), streamsTable(moment));
}

function writeFailure(moment) {
  const { name, stack } = moment.request;
  $("failure").hidden = false;
  $("failure-title").textContent = `${failureTitle(moment)}${name ? `, in ${name}` : ""}`;
  $("failure-facts").textContent = failureFacts(moment);
  $("failure-stack").hidden = stack.length < 2;
  $("failure-stack").replaceChildren($("failure-stack").firstElementChild, stackList(stack, name));
  writeMoment($("at-failure"), "When the allocation failed", moment);
}

