"use strict";
// Everything on the page is drawn from the data and the URL's fragment. Names are only ever set as text.

/**
 * @typedef {{name: string, unit: string, meaning: string, level: ?string, goesToOwner: boolean, lines: [string, string][],
 *            samples: {nodes: number[], ticks: number[], values: number[]}, changes: [number, number, number][]}} Measure
 * @typedef {{names: string[], classes: string[], parents: number[], labels: number[], events: Measure[],
 *            tickNs: number, durationNs: number, system: [number, number, number[]][], otherProcesses: number,
 *            ownerDepths: number[], startMs: ?number, paging: [number, number, number[]][],
 *            processes: {name: string, points: [number, (?number)[]][]}[]}} Data
 * @typedef {{path: number[], value: number, owner: number}} Stack Its labels are in the order in which they are drawn.
 * @typedef {{path: number[], depth: number, value: number, parent: ?Box, children: Box[], element: HTMLElement}} Box
 */

const ROW_HEIGHT = 18;
const NARROWEST = 0.0015;
const ROWS_SHOWN = 100;

/** @param {string} id */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** @type {Data} */
const data = JSON.parse(byId("data").textContent ?? "");
const search = /** @type {HTMLInputElement} */ (byId("search"));
/** @type {Map<Element, Box>} */
const boxes = new Map();
/** @type {?Box} */
let chosen = null;

const view = () => new URLSearchParams(location.hash.slice(1));
const measure = () => data.events.find((event) => event.name === view().get("event")) ?? data.events[0];

/** @param {Record<string, string>} changes An empty value removes its key. */
function go(changes) {
  const next = view();
  for (const [key, value] of Object.entries(changes)) value ? next.set(key, value) : next.delete(key);
  // Typing should not fill the browser's history.
  history["search" in changes ? "replaceState" : "pushState"](null, "", `#${next}`);
  draw();
}

/** @param {string} tag @param {string} text @param {string} className */
function make(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

/** @param {number} value @param {string} unit */
function amount(value, unit) {
  const step = unit === "bytes" ? 1024 : 1000;
  const units = { bytes: [" B", " KiB", " MiB", " GiB", " TiB"], nanoseconds: [" ns", " µs", " ms", " s"] }[unit] ?? ["", "k", "M", "G", "T"];
  const power = Math.min(units.length - 1, Math.floor(Math.log(Math.max(value, 1)) / Math.log(step) + 1e-9));
  const scaled = value / step ** power;
  return (scaled >= 100 || power === 0 ? scaled.toFixed(0) : scaled.toPrecision(3)) + units[power];
}

/** @param {number} part @param {number} whole */
const percent = (part, whole) => `${((100 * part) / (whole || 1)).toFixed(1)}%`;

/** The selected seconds, if any. */
function range() {
  const [since, until] = (view().get("range") ?? "").split("-").map(Number);
  return until > since ? [since, until] : null;
}

/** By node: the sum over the range, or of what is held its last or its highest value. @param {Measure} event */
function values(event) {
  const [first, end] = (range() ?? [0, Infinity]).map((seconds) => Math.round((seconds * 1e9) / data.tickNs));
  const { nodes, ticks, values } = event.samples;
  const sums = new Float64Array(data.parents.length);
  const isStored = event.level === "live" ? end * data.tickNs >= data.durationNs : ticks[0] >= first && ticks[0] < end;
  if (!event.level || isStored) {
    nodes.forEach((node, index) => (sums[node] += event.level || (ticks[index] >= first && ticks[index] < end) ? values[index] : 0));
    return sums;
  }
  let [total, highest, at] = [0, 0, event.level === "live" ? end - 1 : first];
  event.changes.forEach(([, tick, change], index) => {
    total += change;
    const endsTick = event.changes[index + 1]?.[1] !== tick;
    if (event.level === "peak" && endsTick && tick < end && (tick <= first || total > highest)) [highest, at] = [total, Math.max(tick, first)];
  });
  for (const [node, tick, change] of event.changes) sums[node] += tick <= at ? change : 0;
  return sums;
}

let known = { key: "", stacks: /** @type {Stack[]} */ ([]) };

/** Kept while only the zoom, the search or the order changes. */
function stacks() {
  const key = ["event", "range", "inverted"].map((name) => view().get(name)).join();
  if (key !== known.key) {
    const [isInverted, event] = [view().has("inverted"), measure()];
    known = { key, stacks: [] };
    values(event).forEach((value, leaf) => {
      if (value <= 0) return;
      const path = [];
      for (let node = leaf; node !== 0; node = data.parents[node]) path.push(data.labels[node]);
      const owner = path[event.goesToOwner ? data.ownerDepths[leaf] : 0];
      known.stacks.push({ path: isInverted ? path : path.reverse(), value, owner });
    });
  }
  return known.stacks;
}

/** @param {Stack[]} some */
const sum = (some) => some.reduce((total, stack) => total + stack.value, 0);

/** @param {Box} box */
function describe(box) {
  const name = box.depth === 0 ? "all" : data.names[box.path[box.depth - 1]];
  byId("details").textContent = `${name}: ${amount(box.value, measure().unit)}, ${percent(box.value, sum(stacks()))}`;
}

/** @param {boolean[]} isFound By label. */
function drawGraph(isFound) {
  const wanted = view().get("zoom")?.split(".").map(Number) ?? [];
  const inside = stacks().filter((stack) => wanted.every((label, depth) => stack.path[depth] === label));
  const [zoom, shown] = inside.length > 0 ? [wanted, inside] : [[], stacks()];
  const [whole, edge, fragment] = [sum(shown), view().has("inverted") ? "top" : "bottom", document.createDocumentFragment()];
  let deepest = 0;
  boxes.clear();
  // Parents first, with no recursion, since a stack can be thousands of frames deep.
  const pending = [{ members: shown, value: whole, left: 0, depth: 0, parent: /** @type {?Box} */ (null) }];
  for (const { members, value, left, depth, parent } of pending) {
    const path = members[0]?.path ?? [];
    const label = depth === 0 ? 0 : path[depth - 1];
    const element = make("div", value / whole > 0.012 ? data.names[label] : "", isFound[label] ? "found" : data.classes[label]);
    element.style.cssText = `left:${(100 * left) / whole}%;width:${(100 * value) / whole}%;${edge}:${depth * ROW_HEIGHT}px`;
    /** @type {Box} */
    const box = { path, depth, value, parent, children: [], element: fragment.appendChild(element) };
    boxes.set(element, box);
    parent?.children.push(box);
    deepest = depth;
    /** @type {Map<number, {members: Stack[], value: number}>} */
    const groups = new Map();
    for (const stack of members.filter((stack) => depth < stack.path.length)) {
      const group = groups.get(stack.path[depth]) ?? { members: [], value: 0 };
      if (group.members.push(stack) === 1) groups.set(stack.path[depth], group);
      group.value += stack.value;
    }
    let next = left;
    for (const group of [...groups.values()].filter((group) => group.value >= whole * NARROWEST).sort((a, b) => b.value - a.value)) {
      pending.push({ ...group, left: next, depth: depth + 1, parent: box });
      next += group.value;
    }
  }
  // The frames that were zoomed through are drawn at full width, but are worth what they were.
  const spine = [...boxes.values()].slice(0, zoom.length + 1);
  spine.reduce((members, box) => {
    const through = members.filter((stack) => box.depth === 0 || stack.path[box.depth - 1] === zoom[box.depth - 1]);
    box.value = sum(through);
    return through;
  }, stacks());
  byId("graph").replaceChildren(fragment);
  byId("graph").style.height = `${(deepest + 1) * ROW_HEIGHT}px`;
  // One thin tower can be several screens high, so start from the root, or from the frame that was zoomed to.
  const fromRoot = Math.max(0, zoom.length - 3) * ROW_HEIGHT;
  byId("window").style.flexDirection = edge === "top" ? "column" : "column-reverse";
  byId("window").scrollTop = edge === "top" ? fromRoot : -fromRoot;
  byId("unzoom").hidden = zoom.length === 0;
  chosen = spine[zoom.length];
  describe(chosen);
}

/** By label, the first label with the same name, so that a function is one row whether it is inlined or not. */
const rowOf = (() => {
  const first = new Map();
  return data.names.map((name, label) => {
    const key = `${data.classes[label].replace("inlined", "native")} ${name}`;
    return ["task", "marker"].includes(data.classes[label]) ? -1 : (first.get(key) ?? first.set(key, label).get(key));
  });
})();

/** @param {boolean[]} isFound */
function drawTable(isFound) {
  const [self, total, lastStack] = [0, 0, -1].map((value) => new Float64Array(data.names.length).fill(value));
  const [event, whole, order] = [measure(), sum(stacks()), view().get("sort") ?? "self"];
  stacks().forEach(({ path, value, owner }, index) => {
    const leaf = rowOf[owner];
    if (leaf >= 0) self[leaf] += value;
    for (const label of path) {
      const row = rowOf[label];
      if (row >= 0 && lastStack[row] !== index) [total[row], lastStack[row]] = [total[row] + value, index];
    }
  });
  const rows = [...total.keys()].filter((row) => total[row] > 0 && (!search.value || isFound[row]));
  const [first, second] = order === "total" ? [total, self] : [self, total];
  rows.sort((a, b) => (order === "name" ? (data.names[a] < data.names[b] ? -1 : 1) : first[b] - first[a] || second[b] - second[a]));
  const lines = new Map(event.lines);
  const tableRow = (/** @type {number} */ row) => {
    const [element, name] = [make("tr"), data.names[row]];
    const figures = [self[row], total[row]].flatMap((value) => [amount(value, event.unit), percent(value, whole)]);
    element.append(...[...figures, name, lines.get(name) ?? ""].map((text) => make("td", text)));
    element.children[4].prepend(make("span", "", `key ${data.classes[row]}`));
    element.onclick = () => go({ search: name });
    return element;
  };
  byId("functions").replaceChildren(...rows.slice(0, ROWS_SHOWN).map(tableRow));
  document.querySelectorAll("[data-sort]").forEach((button) => (button.ariaPressed = String(button.getAttribute("data-sort") === order)));
}

/** @param {?number[]} seconds */
function drawSelection(seconds) {
  const [from, to] = (seconds ?? [0, 0]).map((time) => Math.min(100, (time * 1e11) / data.durationNs));
  Object.assign(byId("selection"), { hidden: !seconds }).style.cssText = `left:${from}%;width:${to - from}%`;
}

function draw() {
  const theme = view().get("theme") ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  document.documentElement.classList.toggle("dark", theme === "dark");
  const [event, seconds] = [measure(), range()];
  if (!event) return;
  search.value = view().get("search") ?? "";
  const term = search.value.toLowerCase();
  const isFound = data.names.map((name, label) => label > 0 && term !== "" && name.toLowerCase().includes(term));
  const [whole, found] = [sum(stacks()), term ? sum(stacks().filter((stack) => stack.path.some((label) => isFound[label]))) : 0];
  byId("meaning").textContent = `${amount(whole, event.unit)}. Width is ${event.meaning}.`;
  byId("matched").textContent = term ? `Matches: ${amount(found, event.unit)}, ${percent(found, whole)}` : "";
  for (const button of byId("events").children) button.ariaPressed = String(button.textContent === event.name);
  byId("invert").ariaPressed = String(view().has("inverted"));
  Object.assign(byId("range"), { hidden: !seconds, textContent: `${seconds?.map(moment).join(" to ")} ✕` });
  drawSelection(seconds);
  drawGraph(isFound);
  drawTable(isFound);
}

/** @param {string} title @param {{name: string, label: string, shape: string, points: number[][]}[]} series With heights up to 1. */
function addChart(title, series) {
  const caption = make("div", title, "hint");
  const chart = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  chart.setAttribute("viewBox", "0 -0.04 1 1.06");
  chart.setAttribute("preserveAspectRatio", "none");
  for (const { name, label, shape, points } of series) {
    const line = chart.appendChild(document.createElementNS(chart.namespaceURI, shape));
    line.setAttribute("class", name);
    line.setAttribute("points", points.map(([time, height]) => `${time / data.durationNs},${1 - height}`).join(" "));
    caption.append(make("span", "", `key ${name}`), label);
  }
  byId("charts").append(caption, chart);
}

/** Stretches of time as one outline, which drops to 0 where they do not meet.
 * @param {[number, number, number[]][]} stretches @param {(values: number[]) => number} height */
function steps(stretches, height) {
  return stretches.flatMap(([from, to, values], index) => [
    ...(stretches[index - 1]?.[1] === from ? [] : [[from, 0]]),
    [from, height(values)],
    [to, height(values)],
    ...(stretches[index + 1]?.[0] === to ? [] : [[to, 0]]),
  ]);
}

/** @param {string} title @param {[number, string, string][]} columns Each with its class and its label. */
function addPaging(title, columns) {
  const most = (/** @type {number} */ column) => data.paging.reduce((most, [, , rates]) => Math.max(most, rates[column]), 0);
  const top = Math.max(1, ...columns.map(([column]) => most(column)));
  const line = (/** @type {typeof columns[0]} */ [column, name, label]) => {
    const points = steps(data.paging, (rates) => rates[column] / top);
    return { name, label: `${label} up to ${amount(most(column), "events")}`, shape: "polyline", points };
  };
  if (data.paging.length > 0) addChart(title, columns.map(line));
}

/** An agent's windows go by the clock. @param {number} seconds */
const moment = (seconds) => (data.startMs === null ? `${seconds.toFixed(2)} s` : new Date(data.startMs + seconds * 1000).toLocaleString());

function addCharts() {
  const area = (/** @type {string} */ name, /** @type {number} */ parts) => {
    const points = steps(data.system, (shares) => shares.slice(0, parts).reduce((a, b) => a + b));
    return { name, label: name, shape: "polygon", points };
  };
  if (data.system.length > 0) addChart("All CPUs of the machine, 0 to 100%", [area("system", 2), area("user", 1)]);
  addPaging("Pages a second", [[0, "heap", "reclaimed"], [1, "stack", "swapped in"], [2, "kmem", "swapped out"]]);
  addPaging("Faults a second", [[3, "rss", "all"], [4, "heap", "major"]]);
  for (const process of data.processes) {
    const measured = ["heap", "stack", "kmem", "rss"].map((name, index) => {
      const points = process.points.flatMap(([time, values]) => (values[index] === null ? [] : [[time, values[index]]]));
      return { name, points, most: points.reduce((most, [, value]) => Math.max(most, value), 0) };
    });
    const top = Math.max(1, ...measured.map(({ most }) => most));
    const line = (/** @type {typeof measured[0]} */ { name, points, most }) => {
      const label = `${{ kmem: "pages owned", rss: "resident" }[name] ?? name} up to ${amount(most, "bytes")}`;
      return { name, label, shape: "polyline", points: points.map(([time, value]) => [time, value / top]) };
    };
    addChart(process.name, measured.filter(({ points }) => points.length > 0).map(line));
  }
  if (data.otherProcesses > 0) byId("time").append(make("p", `${data.otherProcesses} smaller processes are not shown: see memprof timeline.`, "hint"));
  byId("axis").append(...[0, 1, 2, 3, 4].map((quarter) => make("span", moment((quarter * data.durationNs) / 4e9))));
  byId("time").hidden = byId("charts").children.length === 1;
}

byId("charts").onpointerdown = (down) => {
  const [charts, bounds] = [byId("charts"), byId("charts").getBoundingClientRect()];
  const seconds = (/** @type {PointerEvent} */ pointer) => {
    const along = Math.min(1, Math.max(0, (pointer.clientX - bounds.left) / bounds.width));
    return ((along === 1 ? Math.ceil : Math.round)((along * data.durationNs) / data.tickNs) * data.tickNs) / 1e9;
  };
  const between = (/** @type {PointerEvent} */ pointer) => [seconds(down), seconds(pointer)].sort((a, b) => a - b);
  charts.setPointerCapture(down.pointerId);
  charts.onpointermove = (move) => drawSelection(between(move));
  charts.onpointerup = (up) => {
    charts.onpointermove = charts.onpointerup = null;
    const [since, until] = between(up);
    go({ range: until > since ? `${since}-${until}` : "" });
  };
};

/** @param {Box} box */
const zoomTo = (box) => go({ zoom: box.path.slice(0, box.depth).join(".") });
const invert = () => go({ inverted: view().has("inverted") ? "" : "1", zoom: "" });
/** @param {(box: Box) => void} action @returns {(event: Event) => void} */
const onBox = (action) => (event) => [boxes.get(/** @type {Element} */ (event.target))].forEach((box) => box && action(box));

document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const siblings = chosen?.parent?.children ?? [];
  const [up, down] = view().has("inverted") ? [chosen?.parent, chosen?.children[0]] : [chosen?.children[0], chosen?.parent];
  const beside = (/** @type {number} */ step) => chosen && siblings[siblings.indexOf(chosen) + step];
  const moves = { ArrowUp: up, ArrowDown: down, ArrowLeft: beside(-1), ArrowRight: beside(1) };
  if (event.key === "Escape") go({ zoom: "", search: "", range: "" });
  else if (event.target === search) return;
  else if (event.key === "/") search.focus();
  else if (event.key === "i") invert();
  else if (event.target !== byId("graph")) return;
  else if (event.key === "Enter" && chosen) zoomTo(chosen);
  else if (event.key in moves) {
    chosen?.element.classList.remove("chosen");
    chosen = moves[/** @type {keyof typeof moves} */ (event.key)] ?? chosen;
    chosen?.element.classList.add("chosen");
    chosen?.element.scrollIntoView({ block: "nearest" });
    if (chosen) describe(chosen);
  } else return;
  event.preventDefault();
};

byId("graph").onclick = onBox(zoomTo);
byId("graph").onmouseover = onBox(describe);
byId("invert").onclick = invert;
byId("unzoom").onclick = () => go({ zoom: "" });
byId("range").onclick = () => go({ range: "" });
byId("theme").onclick = () => go({ theme: document.documentElement.classList.contains("dark") ? "light" : "dark" });
search.oninput = () => go({ search: search.value });
document.querySelectorAll("[data-sort]").forEach((button) => button.addEventListener("click", () => go({ sort: button.getAttribute("data-sort") ?? "" })));
for (const { name } of data.events) byId("events").appendChild(make("button", name)).onclick = () => go({ event: name, zoom: "" });
window.onpopstate = draw;
addCharts();
draw();
