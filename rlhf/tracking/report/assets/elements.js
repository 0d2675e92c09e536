// What every part of the page uses. The scripts are joined into one module, in the order of page.py.
// Data reaches the page only as text nodes, and the page's policy forbids any other way.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const runs = data.runs.map((run, index) => ({
  ...run,
  shown: true,
  colour: index < 8 ? `var(--run-${index})` : `oklch(0.65 0.15 ${index * 137.5})`,
  curves: new Map(run.curves.map((curve) => [curve.name, curve])),
}));

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter((child) => child));
  return made;
}

function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

function swatch(colour) {
  const made = element("i", "swatch");
  made.style.background = colour;
  return made;
}

function number(value, digits = 4) {
  if (value === null) return "none";
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  return size && (size < 1e-3 || size >= 1e6) ? rounded.toExponential() : String(rounded);
}

function duration(seconds) {
  if (seconds >= 7200) return `${number(seconds / 3600, 3)} h`;
  if (seconds >= 180) return `${number(seconds / 60, 3)} min`;
  return seconds && seconds < 1 ? `${number(seconds * 1000, 2)} ms` : `${number(seconds, 3)} s`;
}

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const largest = (values, start = -Infinity) => values.reduce((a, b) => Math.max(a, b), start);
const smallest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const arrowOf = (event) => ({ ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity })[event.key];

// Each row is [label, value, colour if any], or a heading.
function showTooltip(x, y, rows) {
  const tooltip = byId("tooltip");
  const line = ([label, value, colour]) =>
    element("div", "", element("span", "", colour && swatch(colour), label), element("b", "", value));
  tooltip.replaceChildren(...rows.map((row) => (Array.isArray(row) ? line(row) : element("h4", "", row))));
  tooltip.hidden = false;
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const fitsRight = x + width + 24 < document.documentElement.clientWidth;
  tooltip.style.left = `${Math.max(4, fitsRight ? x + 14 : x - width - 14)}px`;
  tooltip.style.top = `${Math.max(4, y + height + 24 < innerHeight ? y + 14 : y - height - 14)}px`;
}

function hideTooltip() {
  byId("tooltip").hidden = true;
}
