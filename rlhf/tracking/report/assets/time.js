// A bar for each step of a run, stacked from its parts. Evaluation is no part of a step, and has its own.

const partColour = (part) => `var(--${part.name})`;
const sum = (values) => values.reduce((a, b) => a + b, 0);

function describeTimes(parts, evaluation) {
  const { steps, stretch } = evaluation;
  const heights = steps.map((_, index) => sum(parts.map((part) => part.values[index])));
  function bars(x, y, step, index) {
    const [left, room] = [x(step - stretch * 0.42), x(stretch * 0.84) - x(0)];
    const bar = (part, offset, share, base) => {
      const top = y(base + part.values[index]);
      const box = { x: left + offset * room, y: top, width: share * room, height: y(base) - top };
      return shape("rect", { ...box, fill: partColour(part) });
    };
    const share = evaluation.values[index] ? 0.68 : 1;
    const below = (count) => sum(parts.slice(0, count).map((part) => part.values[index]));
    return [...parts.map((part, count) => bar(part, 0, share, below(count))), bar(evaluation, 0.74, 0.26, 0)];
  }
  return {
    steps,
    xRange: [steps[0] - stretch / 2, steps.at(-1) + stretch / 2],
    yRange: [0, largest([...heights, ...evaluation.values]) * 1.05 || 1],
    marks: (x, y) => steps.flatMap((step, index) => bars(x, y, step, index)),
    rowsAt: (step) =>
      [...parts, evaluation].map((part) => [
        part.name,
        duration(part.values[steps.indexOf(step)]),
        partColour(part),
      ]),
  };
}

function timeChart(run) {
  const [parts, evaluation] = [run.times.slice(0, -1), run.times.at(-1)];
  const whole = sum(parts.map((part) => part.total));
  const total = (part, share) =>
    element(
      "tr",
      "",
      element("th", "", swatch(partColour(part)), part.name),
      element("td", "", duration(part.total)),
      element("td", "note", share),
    );
  const totals = parts.map((part) => total(part, `${Math.round((100 * part.total) / (whole || 1))}%`));
  const unit = evaluation.stretch > 1 ? `seconds a step, in means of ${evaluation.stretch}` : "seconds a step";
  return element(
    "figure",
    "card time",
    element("figcaption", "", swatch(run.colour), run.name, element("span", "note", unit)),
    plot(`Seconds a step in ${run.name}`, () => describeTimes(parts, evaluation)),
    element("table", "", ...totals, total(evaluation, "apart")),
  );
}

function showTimes() {
  const charts = runs.filter((run) => run.shown && run.times.length).map(timeChart);
  byId("time-charts").replaceChildren(...(charts.length ? charts : [element("p", "note", "No times.")]));
}
