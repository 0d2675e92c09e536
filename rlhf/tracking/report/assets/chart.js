// The frame of a chart: axes over steps, and values under the pointer or the arrow keys.

const HEIGHT = 132;
const MARGIN = { left: 46, right: 10, top: 8, bottom: 20 };

// A chart is drawn only when it is in view, so a page with thousands of them stays quick.
const painters = new WeakMap();
const inView = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      inView.unobserve(target);
      painters.get(target)();
    }
  },
  { rootMargin: "600px" },
);
const resized = new ResizeObserver((entries) => entries.forEach(({ target }) => inView.observe(target)));

function repaintCharts() {
  for (const plot of document.querySelectorAll(".plot")) inView.observe(plot);
}

// Round values between low and high.
function ticks(low, high, count, leastGap = 0) {
  const rough = Math.max((high - low) / count, leastGap);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

// `describe()` gives {steps, xRange, yRange, marks(x, y), rowsAt(step)}, or null for nothing to draw.
function plot(label, describe) {
  const holder = element("div", "plot");
  holder.tabIndex = 0;
  holder.setAttribute("role", "img");
  holder.setAttribute("aria-label", `${label}. The arrow keys read its values.`);
  painters.set(holder, () => paint(holder, describe()));
  resized.observe(holder);
  return holder;
}

function paint(holder, chart) {
  if (!chart) {
    holder.onpointermove = holder.onkeydown = null;
    holder.replaceChildren(element("p", "note", "No values"));
    return;
  }
  const width = holder.clientWidth;
  const [right, bottom] = [width - MARGIN.right, HEIGHT - MARGIN.bottom];
  const scale = ([low, high], from, to) => (value) => from + ((value - low) / (high - low)) * (to - from);
  const x = scale(chart.xRange, MARGIN.left, right);
  const y = scale(chart.yRange, bottom, MARGIN.top);
  const svg = shape("svg", { width, height: HEIGHT });
  for (const value of ticks(...chart.yRange, 5)) {
    svg.append(
      shape("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) }),
      shape("text", { x: MARGIN.left - 6, y: y(value) + 3.5, "text-anchor": "end" }, number(value, 5)),
    );
  }
  for (const step of ticks(...chart.xRange, Math.max(2, width / 56), 1)) {
    svg.append(shape("text", { x: x(step), y: HEIGHT - 4, "text-anchor": "middle" }, number(step, 6)));
  }
  const cursor = shape("line", { class: "cursor", y1: MARGIN.top, y2: bottom, visibility: "hidden" });
  svg.append(...chart.marks(x, y), cursor);
  holder.replaceChildren(svg);
  followCursor(holder, chart, x, cursor);
}

function followCursor(holder, { steps, rowsAt }, x, cursor) {
  let current = -1;
  function moveTo(index, top) {
    current = clamp(index, 0, steps.length - 1);
    const [box, left] = [holder.getBoundingClientRect(), x(steps[current])];
    cursor.setAttribute("transform", `translate(${left})`);
    cursor.setAttribute("visibility", "visible");
    showTooltip(box.left + left, top ?? box.top, [`step ${steps[current]}`, ...rowsAt(steps[current])]);
  }
  holder.onpointermove = (event) => {
    const left = event.clientX - holder.getBoundingClientRect().left;
    const distances = steps.map((step) => Math.abs(x(step) - left));
    moveTo(distances.indexOf(smallest(distances)), event.clientY);
  };
  holder.onkeydown = (event) => {
    if (!arrowOf(event)) return;
    event.preventDefault();
    moveTo(current + arrowOf(event));
  };
  holder.onpointerleave = holder.onblur = () => {
    cursor.setAttribute("visibility", "hidden");
    hideTooltip();
  };
}
