// The score explorer. BokehJS draws; this file connects it to the page's controls and to the data of explorer.py.
// Users' text only ever goes into text nodes. It is never given to BokehJS, which would read $$…$$ as mathematics.
"use strict";

const MATCHES_AT_ONCE = 100;
const REACH_PIXELS = 24;
const SHOWN_SCORES = 4;

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("explorer-data").textContent);
const rows = [...data.names.keys()];
const measures = [...data.distances, data.anomaly];
const axes = [...data.components, ...measures];
const colourings = [null, ...data.labels, ...data.features, ...measures];
const count = (number) => number.toLocaleString("en-US");

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function numbers(column) {
  if (!column.values) {
    const { buffer } = Uint8Array.from(atob(column.doubles ?? column.singles), (sign) => sign.charCodeAt(0));
    column.values = column.doubles
      ? new Float64Array(buffer)
      : Float64Array.from(new Float32Array(buffer), (value) => value * column.unit);
  }
  return column.values;
}

function figure(value, digits = 5) {
  const size = Math.abs(value);
  const notation = size >= 1e15 || (size > 0 && size < 1e-6) ? "scientific" : "standard";
  return value.toLocaleString("en-US", { maximumSignificantDigits: digits, notation });
}

function extent(values) {
  const known = [...values].filter((value) => !Number.isNaN(value));
  return [Math.min(...known), Math.max(...known)];
}

const chosenAxes = () => [axes[byId("across").selectedIndex], axes[byId("up").selectedIndex]];

// The plot

const blank = (value) => rows.map(() => value);
const source = new Bokeh.ColumnDataSource({
  data: { x: blank(0), y: blank(0), colour: blank("grey"), marker: blank("circle"), alpha: blank(1) },
});
const ranges = [new Bokeh.Range1d(), new Bokeh.Range1d()];
const wheel = new Bokeh.WheelZoomTool();
const drags = { move: new Bokeh.PanTool(), box: new Bokeh.BoxSelectTool(), lasso: new Bokeh.LassoSelectTool() };
const plot = Bokeh.Plotting.figure({
  x_range: ranges[0],
  y_range: ranges[1],
  sizing_mode: "stretch_both",
  tools: [...Object.values(drags), wheel],
  toolbar_location: null,
  background_fill_color: null,
  border_fill_color: null,
});
const place = { x: { field: "x" }, y: { field: "y" } };
const dots = plot.scatter({
  ...place,
  source,
  size: Math.min(9, Math.max(4.5, 200 / Math.sqrt(rows.length))),
  marker: { field: "marker" },
  fill_color: { field: "colour" },
  fill_alpha: { field: "alpha" },
  line_color: null,
});
dots.setv({ selection_glyph: null, nonselection_glyph: null });
drags.box.renderers = drags.lasso.renderers = [dots];
plot.toolbar.active_drag = drags.move;

function rings(size, line_width) {
  const source = new Bokeh.ColumnDataSource({ data: { x: [], y: [] } });
  return plot.scatter({ ...place, source, size, line_width, fill_color: null });
}
const [outlierRings, currentRing] = [rings(12, 1), rings(20, 2.5)];
const limitLines = ["height", "width"].map((dimension) => new Bokeh.Span({ dimension, line_dash: [5, 4] }));
limitLines.forEach((line) => plot.add_layout(line));

let current = 0;
let isHeld = false;

function ring(renderer, chosen) {
  const [x, y] = chosenAxes().map((axis) => chosen.map((row) => numbers(axis)[row]));
  renderer.data_source.data = { x, y };
}

function followTheme() {
  const style = getComputedStyle(document.documentElement);
  const [ink, line, alarm] = ["--ink", "--line", "--alarm"].map((name) => style.getPropertyValue(name).trim());
  plot.outline_line_color = line;
  for (const grid of [...plot.xgrids, ...plot.ygrids]) grid.grid_line_color = line;
  for (const axis of [...plot.xaxes, ...plot.yaxes]) {
    axis.setv({ axis_line_color: ink, major_tick_line_color: ink, minor_tick_line_color: null });
    axis.setv({ axis_label_text_color: ink, axis_label_text_font_size: "14px", axis_label_text_font_style: "normal" });
    axis.setv({ major_label_text_color: ink, major_label_text_font_size: "12px" });
  }
  for (const renderer of [outlierRings, currentRing]) renderer.glyph.line_color = ink;
  for (const limit of limitLines) limit.line_color = alarm;
}

function showAll() {
  chosenAxes().forEach((axis, side) => {
    const [low, high] = extent([...numbers(axis), axis.limit ?? numbers(axis)[0]]);
    const margin = 0.06 * (high - low) || 1;
    ranges[side].setv({ start: low - margin, end: high + margin });
  });
}

function move(zoom, shifts = [0, 0]) {
  ranges.forEach((range, side) => {
    const length = range.end - range.start;
    const middle = range.start + length * (0.5 + shifts[side]);
    range.setv({ start: middle - length / zoom / 2, end: middle + length / zoom / 2 });
  });
}

function changeAxes() {
  const [across, up] = chosenAxes();
  source.data = { ...source.data, x: numbers(across), y: numbers(up) };
  [plot.xaxes[0].axis_label, plot.yaxes[0].axis_label] = [across.title, up.title];
  [limitLines[0].location, limitLines[1].location] = [across.limit ?? null, up.limit ?? null];
  ring(outlierRings, data.ringed);
  showAll();
  showRow(current);
}

// Colours

let matches = rows;

function swatch(background) {
  const made = element("span", { className: "swatch" });
  made.style.background = background;
  return made;
}

function byGroups(label) {
  const groups = label.ranks.map((rank) => label.groups[rank]);
  const legend = label.legend.map((name, group) => {
    const button = element("button", { type: "button" }, swatch(label.colours[group]), element("bdi", {}, name));
    button.onclick = () => select(rows.filter((row) => groups[row] === group));
    return button;
  });
  return { colour: groups.map((group) => label.colours[group]), marker: groups.map((group) => label.markers[group]), legend };
}

// Every value of a label, for one that has more than its legend can name.
function picker(label) {
  const options = label.texts.map((text) => new Option(text.trim() ? text : "(blank)"));
  const made = element("select", { id: "pick", ariaLabel: "Pick out a value" }, new Option("Pick out…"), ...options);
  made.onchange = () => select(made.selectedIndex ? rows.filter((row) => label.ranks[row] === made.selectedIndex - 1) : rows);
  return made;
}

function byRamp(column) {
  const values = column.ranks ?? numbers(column);
  const [low, high] = extent(values);
  const [first, last] = [low, high].map((end) => element("bdi", {}, column.texts?.[end] ?? figure(end)));
  const bar = swatch(`linear-gradient(to right, ${data.ramp})`);
  bar.classList.add("ramp");
  const shade = (value) => data.ramp[Math.round(((value - low) / (high - low || 1)) * (data.ramp.length - 1))] ?? "grey";
  return { colour: Array.from(values, shade), marker: blank("circle"), legend: [first, bar, last] };
}

function changeColours() {
  const column = colourings[byId("colour").selectedIndex];
  const plain = () => ({ colour: blank(data.plain), marker: blank("circle"), legend: [] });
  const { legend, ...looks } = (!column ? plain : column.groups ? byGroups : byRamp)(column);
  source.data = { ...source.data, ...looks };
  const isWhole = !column?.texts || column.legend?.length === column.texts.length;
  byId("legend").replaceChildren(...legend, ...(isWhole ? [] : [picker(column)]));
}

// One row

const sheetImages = [];

async function paintThumbnail(canvas, row) {
  const { width, height, pitch, perSheet, sheets } = data.thumbnails;
  const number = Math.floor(row / perSheet);
  Object.assign(canvas, { width, height });
  const sheet = (sheetImages[number] ??= element("img", { src: sheets[number] }));
  await sheet.decode();
  canvas.getContext("2d").drawImage(sheet, 0, (row % perSheet) * pitch, width, height, 0, 0, width, height);
}

function thumbnails(row) {
  if (!data.thumbnails) return [];
  const canvas = element("canvas", { ariaHidden: "true" });
  paintThumbnail(canvas, row);
  return [canvas];
}

function showRow(row, hold = isHeld) {
  [current, isHeld] = [row, hold && row !== undefined];
  currentRing.glyph.line_dash = isHeld ? [] : [4, 3];
  ring(currentRing, row === undefined ? [] : [row]);
  if (row === undefined) return byId("row").replaceChildren(element("p", { className: "aside" }, "Nothing is selected."));
  const measured = new Set([...chosenAxes(), ...data.components.slice(0, SHOWN_SCORES), ...measures]);
  const beyond = (axis) => (axis.limit != null && numbers(axis)[row] > axis.limit ? ` > ${figure(axis.limit, 3)}` : "");
  const labels = data.labels.filter((label) => label.isShown);
  const where = element("p", { className: "aside" }, data.places[row] === data.names[row] ? "" : data.places[row]);
  const cell = (value) => (Number.isNaN(value) ? "missing" : figure(value, 7));
  const facts = [
    ...labels.map((label) => [label.title, label.texts[label.ranks[row]]]),
    ...[...measured].map((axis) => [axis.title, figure(numbers(axis)[row]) + beyond(axis)]),
    ...data.features.map((feature) => [feature.title, cell(numbers(feature)[row])]),
  ];
  const pairs = facts.filter(([, text]) => text).flatMap(([title, text]) => [element("dt", {}, title), element("dd", {}, text)]);
  byId("row").replaceChildren(...thumbnails(row), element("h3", {}, data.names[row]), where, element("dl", {}, ...pairs));
}

function rowAt({ x, y }) {
  const { frame } = Bokeh.index.get_one(plot);
  const [xs, ys] = chosenAxes().map(numbers);
  const [wide, tall] = [frame.bbox.width, frame.bbox.height].map((size, side) => size / ranges[side].span);
  const distances = matches.map((row) => Math.hypot((xs[row] - x) * wide, (ys[row] - y) * tall));
  const least = Math.min(...distances);
  return least <= REACH_PIXELS ? matches[distances.indexOf(least)] : undefined;
}

function hover(event) {
  const row = isHeld ? undefined : rowAt(event);
  if (row !== undefined && row !== current) showRow(row);
}

function click(event) {
  const row = rowAt(event);
  showRow(row ?? current, row !== undefined && !(isHeld && row === current));
}

// The selection, which a search, a key of the legend or a drag makes

function listMore(number = MATCHES_AT_ONCE) {
  const listed = byId("matches").childElementCount;
  for (const row of matches.slice(listed, listed + number)) {
    const button = element("button", { type: "button" }, ...thumbnails(row), element("bdi", {}, data.names[row]));
    button.onclick = button.onfocus = () => showRow(row, true);
    byId("matches").append(button);
  }
  byId("more").hidden = listed + number >= matches.length;
}

function select(found) {
  matches = found;
  const isAll = found === rows;
  const alpha = blank(0.06);
  for (const row of found) alpha[row] = found.length > 2000 ? 0.65 : 0.9;
  source.data = { ...source.data, alpha };
  byId("matches").replaceChildren();
  listMore(isAll ? data.firstUnusual : MATCHES_AT_ONCE);
  const all = `the ${count(rows.length)} rows${rows.length < data.seen ? ` in this page, of ${count(data.seen)}` : ""}`;
  byId("found").textContent = isAll ? `The most unusual of ${all}:` : `${count(found.length)} found among ${all}`;
  byId("copy").disabled = byId("save").disabled = isAll || !found.length;
  showRow(found[0], false);
}

const selectedNames = () => matches.map((row) => `${data.names[row]}\n`).join("");

async function copyNames() {
  const say = (text) => (byId("found").textContent = text);
  await navigator.clipboard.writeText(selectedNames()).then(
    () => say(`${count(matches.length)} copied`),
    () => say("The browser does not allow copying. Save the names instead."),
  );
}

function saveNames() {
  const href = URL.createObjectURL(new Blob([selectedNames()], { type: "text/plain" }));
  element("a", { href, download: "selected.txt" }).click();
}

function selectDragged() {
  const dragged = [...source.selected.indices].sort((a, b) => a - b);
  if (!dragged.length) return;
  source.selected.clear();
  byId("search").value = "";
  select(dragged);
}

let searched;

function search() {
  const fold = (text) => text.normalize("NFC").toLowerCase();
  const query = fold(byId("search").value.trim());
  if (!query) return select(rows);
  const texts = (row) => [data.names[row], data.places[row], ...data.labels.map((one) => one.texts[one.ranks[row]])];
  searched ??= rows.map((row) => fold(texts(row).join("\n")));
  const isExact = (row) => searched[row].startsWith(`${query}\n`);
  select(rows.filter((row) => searched[row].includes(query)).sort((a, b) => isExact(b) - isExact(a)));
}

// The controls

function showEverything() {
  byId("search").value = "";
  search();
  showAll();
}

const KEYS = {
  "+": () => move(1.5),
  "=": () => move(1.5),
  "-": () => move(1 / 1.5),
  0: showAll,
  Escape: () => showRow(current, false),
  ArrowLeft: () => move(1, [-0.1, 0]),
  ArrowRight: () => move(1, [0.1, 0]),
  ArrowUp: () => move(1, [0, 0.1]),
  ArrowDown: () => move(1, [0, -0.1]),
};

function offer(id, columns, chosen, onchange) {
  byId(id).append(...columns.map((column) => new Option(column?.title ?? "Nothing")));
  Object.assign(byId(id), { selectedIndex: chosen, onchange });
}

offer("across", axes, 0, changeAxes);
offer("up", axes, data.components.length > 1 ? 1 : axes.length - 2, changeAxes);
offer("colour", colourings, colourings.findIndex((column) => (column?.title ?? null) === data.colour), changeColours);
byId("search").oninput = search;
byId("zoom-in").onclick = KEYS["+"];
byId("zoom-out").onclick = KEYS["-"];
byId("reset").onclick = showEverything;
byId("plot").onkeydown = (event) => {
  if (!KEYS[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  KEYS[event.key]();
};
// The wheel scrolls the page until the plot has the focus.
for (const type of ["pointerdown", "focusin", "focusout"]) {
  byId("plot").addEventListener(type, () => (wheel.active = type !== "focusout"), { capture: true });
}
byId("drags").onchange = ({ target }) => (drags[target.value].active = true);
byId("take-odd").onclick = () => select([...data.ringed]);
byId("take-odd").disabled = !data.ringed.length;
byId("copy").onclick = copyNames;
byId("save").onclick = saveNames;
byId("more").onclick = () => listMore();
byId("sampled").hidden = rows.length === data.seen;
source.selected.properties.indices.change.connect(selectDragged);
plot.on_event("mousemove", hover);
plot.on_event("tap", click);
for (const query of ["(prefers-color-scheme: dark)", "print"]) matchMedia(query).onchange = followTheme;

byId("explorer").hidden = false;
followTheme();
changeAxes();
changeColours();
search();
Bokeh.Plotting.show(plot, byId("plot"));
