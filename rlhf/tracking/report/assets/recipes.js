// The settings in which the runs differ.

function showRecipes() {
  const heading = runs.map((run) => element("th", "", swatch(run.colour), run.name));
  const row = ([key, ...values]) =>
    element("tr", "", element("th", "", key), ...values.map((value) => element("td", "value", value)));
  byId("recipes").hidden = !data.differences.length;
  byId("differences").append(element("tr", "", element("th", "", "Setting"), ...heading), ...data.differences.map(row));
}
