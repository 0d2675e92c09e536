// A chart for each metric, with a line for each run.

const MOST_DOTS = 30;

// An exponential average, corrected for its start.
function smoothed(values, weight) {
  let [sum, mass] = [0, 0];
  return values.map((value) => {
    if (value === null) return null;
    [sum, mass] = [sum * weight + value, mass * weight + 1];
    return sum / mass;
  });
}

function line(steps, values, x, y, colour, className) {
  const isGap = (index) => (values[index] ?? null) === null;
  const marks = [];
  let path = "";
  values.forEach((value, index) => {
    if (value === null) return;
    const [cx, cy] = [x(steps[index]).toFixed(1), y(value).toFixed(1)];
    path += `${isGap(index - 1) ? "M" : "L"}${cx} ${cy}`;
    if (values.length <= MOST_DOTS || (isGap(index - 1) && isGap(index + 1))) {
      marks.push(shape("circle", { class: className, cx, cy, r: 2.2, fill: colour }));
    }
  });
  return [shape("path", { class: className, d: path, stroke: colour }), ...marks];
}

function padded(values) {
  const [low, high] = [smallest(values), largest(values)];
  const room = (high - low) * 0.08 || Math.abs(high) * 0.1 || 1;
  return [low < 0 ? low - room : Math.max(0, low - room), high + room];
}

// A run that is averaged over stretches answers with the stretch that holds the step.
function curveRow({ run, steps, values, stretch }, step) {
  const index = stretch > 1 ? steps.findIndex((each) => each >= step) : steps.indexOf(step);
  if (index < 0) return [];
  const label = stretch > 1 ? `${run.name} (mean of ${stretch})` : run.name;
  return [[label, values[index] === null ? "not finite" : number(values[index], 5), run.colour]];
}

function describeCurves(name) {
  const curves = runs
    .filter((run) => run.shown && run.curves.has(name))
    .map((run) => ({ run, ...run.curves.get(name) }));
  const known = curves.flatMap((curve) => curve.values).filter((value) => value !== null);
  if (!known.length) return null;
  const steps = [...new Set(curves.flatMap((curve) => curve.steps))].sort((a, b) => a - b);
  const weight = byId("smoothing").valueAsNumber;
  return {
    steps,
    xRange: steps.length > 1 ? [steps[0], steps.at(-1)] : [steps[0] - 0.5, steps[0] + 0.5],
    yRange: padded(known),
    marks: (x, y) =>
      curves.flatMap(({ run, steps, values }) => [
        ...(weight ? line(steps, values, x, y, run.colour, "raw") : []),
        ...line(steps, smoothed(values, weight), x, y, run.colour, "curve"),
      ]),
    rowsAt: (step) => curves.flatMap((curve) => curveRow(curve, step)),
  };
}

function metricChart(name) {
  const figure = element("figure", "card", element("figcaption", "", name));
  figure.append(plot(name, () => describeCurves(name)));
  figure.dataset.metric = name;
  return figure;
}

function filterMetrics() {
  const wanted = byId("filter").value.trim().toLowerCase();
  for (const section of byId("sections").children) {
    const figures = [...section.querySelectorAll("figure")];
    for (const figure of figures) figure.hidden = !figure.dataset.metric.toLowerCase().includes(wanted);
    section.hidden = figures.every((figure) => figure.hidden);
    section.open ||= Boolean(wanted);
  }
}

function startCurves() {
  byId("key-charts").append(...data.key_metrics.map(metricChart));
  for (const [title, names] of data.sections) {
    const summary = element("summary", "", title, element("span", "note", String(names.length)));
    const section = element("details", "", summary, element("div", "charts", ...names.map(metricChart)));
    section.open = true;
    byId("sections").append(section);
  }
  const notes = runs.map((run) => {
    const stretch = largest([...run.curves.values()].map((curve) => curve.stretch));
    if (!run.curves.size) return `${run.name} has logged no step yet.`;
    return stretch > 1 ? `In ${run.name}, a point is the mean of up to ${stretch} steps.` : "";
  });
  byId("curves-note").textContent = notes.join(" ").trim();
  byId("smoothing").oninput = repaintCharts;
  byId("filter").oninput = filterMetrics;
}
