const byId = (id) => document.getElementById(id);
const { checkpoints, steps, first, ramp } = JSON.parse(byId("outline").textContent);
const tensors = JSON.parse(byId("curves").textContent);
const byName = new Map(tensors.map((tensor) => [tensor.name, tensor]));
const labels = steps.map((step, n) => String(step ?? checkpoints[n]));
const figure = (value) => String(Number(value.toPrecision(4))).replace(/^(\d{7,}|0\.0000\d+)$/, value.toExponential(2));
const naturally = new Intl.Collator(undefined, { numeric: true }).compare;

const MEASURES = {
  relative: ({ update, norm }, n) => update[n] && update[n] / Math.max(norm[n], update[n]),
  norm: ({ norm }, n) => norm[n],
  max_abs: ({ max_abs }, n) => max_abs[n],
};
const CHARTS = { norm: "Norm", max_abs: "Largest magnitude", update: "Norm of the update" };
const WIDTH = 500, HEIGHT = 150, LEFT = 76, RIGHT = WIDTH - 12, TOP = 28, BOTTOM = HEIGHT - 20;

function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI, tag);
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
  element.textContent = text;
  return parent.appendChild(element);
}

function rangeOf(values) {
  return [values.reduce((a, b) => Math.min(a, b), Infinity), values.reduce((a, b) => Math.max(a, b), -Infinity)];
}

// A name as far as its first number, or else without its last part.
function layerOf(name) {
  return name.match(/^(.*?[./_])?\d+(?=[./])/)?.[0] ?? name.replace(/[./][^./]*$/, "");
}

// NaN and infinity count as the highest. The value is -1 where no member has one.
function highest(members, n, measure) {
  const cells = members.map((tensor) => ({ tensor, value: tensor.bad.includes(n) ? Infinity : measure(tensor, n) ?? -1 }));
  return cells.reduce((best, cell) => (cell.value > best.value ? cell : best));
}

function colour(value, low, high) {
  const place = (high > low ? Math.log(value / low) / Math.log(high / low) : 0) * (ramp.length - 1);
  const step = Math.min(Math.floor(place), ramp.length - 2);
  return `rgb(${ramp[step].map((start, n) => Math.round(start + (ramp[step + 1][n] - start) * (place - step)))})`;
}

function drawMap() {
  const wanted = byId("filter").value.trim().toLowerCase();
  const layers = new Map();
  for (const tensor of tensors.filter(({ name }) => name.toLowerCase().includes(wanted))) {
    const layer = layerOf(tensor.name);
    (layers.get(layer) ?? layers.set(layer, []).get(layer)).push(tensor);
  }
  const measure = MEASURES[byId("measure").value];
  const rows = [...layers.keys()].sort(naturally).map((layer) => ({
    layer,
    cells: labels.map((_, n) => highest(layers.get(layer), n, measure)),
  }));
  const values = rows.flatMap(({ cells }) => cells.map(({ value }) => value)).filter((v) => v > 0 && v < Infinity);
  const [low, high] = rangeOf(values);
  byId("low").textContent = values.length ? figure(low) : "";
  byId("high").textContent = values.length ? figure(high) : "";

  byId("map").replaceChildren();
  const head = add(byId("map"), "tr");
  ["", ...labels].forEach((label) => add(head, "th", {}, label));
  for (const { layer, cells } of rows) {
    const row = add(byId("map"), "tr");
    add(row, "th", {}, layer);
    cells.forEach(({ tensor, value }, n) => {
      const [look, text] = { [-1]: ["absent", "no value"], 0: ["same", "0"], Infinity: ["broken", "NaN or infinity"] }[value] ?? [];
      const title = `${tensor.name} in ${checkpoints[n]}: ${text ?? figure(value)}`;
      const cell = add(row, "td", { class: `cell ${look ?? ""}`, title, "data-name": tensor.name });
      if (!look) cell.style.background = colour(value, low, high);
    });
  }
}

// Checkpoints lie at their steps if those rise, and otherwise evenly.
const doStepsRise = steps.every((step, n) => step !== null && (n === 0 || step > steps[n - 1]));
const places = doStepsRise ? steps : steps.map((_, n) => n);
const x = (n) => LEFT + ((places[n] - places[0]) / (places.at(-1) - places[0])) * (RIGHT - LEFT);

function drawChart(tensor, key) {
  const points = tensor[key].map((value, n) => ({ value, n })).filter(({ value }) => value !== null);
  const [low, high] = rangeOf(points.map(({ value }) => value));
  const least = rangeOf(points.map(({ value }) => value).filter((value) => value > 0))[0];
  const isLogarithmic = high > 100 * least;
  const scaled = isLogarithmic ? (value) => Math.log(Math.max(value, least / 10)) : (value) => value;
  const y = (value) => BOTTOM - (BOTTOM - TOP) * (high > low ? (scaled(value) - scaled(low)) / (scaled(high) - scaled(low)) : 0.5);

  const svg = add(byId("charts"), "svg", { id: key, width: WIDTH, height: HEIGHT, role: "img", "aria-label": CHARTS[key] });
  add(svg, "text", { x: LEFT, y: 16, "font-weight": 600 }, CHARTS[key] + (isLogarithmic ? ", on a log scale" : ""));
  add(svg, "text", { x: LEFT, y: HEIGHT - 4 }, labels[0]);
  add(svg, "text", { x: RIGHT, y: HEIGHT - 4, "text-anchor": "end" }, labels.at(-1));
  for (const value of points.length ? new Set([low, high]) : []) {
    add(svg, "line", { class: "axis", x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) });
    add(svg, "text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, figure(value));
  }
  for (const n of tensor.bad) {
    const mark = add(svg, "line", { class: "fault", x1: x(n), x2: x(n), y1: TOP, y2: BOTTOM });
    add(mark, "title", {}, `${checkpoints[n]}: NaN or infinity`);
  }
  add(svg, "polyline", { class: "line", points: points.map(({ value, n }) => `${x(n)},${y(value)}`).join(" ") });
  for (const { value, n } of points) {
    add(add(svg, "circle", { class: "point", cx: x(n), cy: y(value), r: 3 }), "title", {}, `${checkpoints[n]}: ${figure(value)}`);
  }
}

function choose(name) {
  if (!byName.has(name)) return;
  byId("tensor").value = name;
  byId("charts").replaceChildren();
  Object.keys(CHARTS).forEach((key) => drawChart(byName.get(name), key));
}

tensors.forEach(({ name }) => add(byId("names"), "option", { value: name }));
byId("measure").addEventListener("change", drawMap);
byId("filter").addEventListener("input", drawMap);
byId("tensor").addEventListener("input", ({ target }) => choose(target.value));
byId("map").addEventListener("click", ({ target }) => choose(target.dataset.name));
byId("findings").addEventListener("click", ({ target }) => target.matches("button") && choose(target.textContent));
drawMap();
choose(first);
