// The settings in which the runs differ, and the instructions that they have evolved.

function showRecipes() {
  const heading = runs.map((run) => element("th", "", swatch(run.colour), run.name));
  const row = ([key, ...values]) =>
    element("tr", "", element("th", "", key), ...values.map((value) => element("td", "value", value)));
  byId("recipes").hidden = !data.differences.length;
  byId("differences").append(element("tr", "", element("th", "", "Setting"), ...heading), ...data.differences.map(row));
}

function showInstructions() {
  const rows = runs.flatMap((run) =>
    run.instructions.toSorted((a, b) => b.chance - a.chance).map(({ id, text, weight, chance }) => [
      element("th", "", swatch(run.colour), `${run.name} #${id}`),
      element("td", "", element("div", "text", text)),
      ...[weight, chance].map((value) => element("td", "value", number(value, 3))),
    ]),
  );
  const heading = ["Run and id", "Instruction", "Weight", "Chance"].map((text) => element("th", "", text));
  byId("instructions").hidden = !rows.length;
  byId("population").append(...[heading, ...rows].map((cells) => element("tr", "", ...cells)));
}
