// What has changed for each task of an evaluation set between two steps. The largest changes come first.

const MAX_ROWS = 300;
const CHANGES = {
  all: () => true,
  better: (change) => change > 0,
  worse: (change) => change < 0,
  unchanged: (change) => change === 0,
};
const sets = runs.flatMap((run) =>
  run.evaluations.map((set) => ({ ...set, label: runs.length > 1 ? `${run.name}: ${set.name}` : set.name })),
);

function replyCell(found) {
  if (!found) return element("td", "note", "Not evaluated.");
  const reward = found.reward === null ? "unscored" : `reward ${number(found.reward, 3)}`;
  const samples = found.samples > 1 && element("span", "note", ` mean of ${found.samples}`);
  return element("td", "", element("b", "", reward), samples, element("div", "text", found.reply));
}

function taskRow({ task, before, after, change }) {
  const answer = task.answer && element("div", "note", "answer ", element("b", "", task.answer));
  const kind = change > 0 ? "better" : change < 0 ? "worse" : "note";
  return element(
    "tr",
    "",
    element("td", "", element("div", "text", task.prompt), answer),
    replyCell(before),
    replyCell(after),
    element("td", kind, change !== null && `${change > 0 ? "+" : ""}${number(change, 3)}`),
  );
}

function showTasks() {
  const set = sets[byId("set").selectedIndex];
  const steps = [byId("before").value, byId("after").value];
  const rows = set.tasks.map((task) => {
    const [before, after] = steps.map((step) => task.at[step]);
    const isKnown = [before, after].every((found) => found && found.reward !== null);
    return { task, before, after, change: isKnown ? after.reward - before.reward : null };
  });
  const kinds = Object.entries(CHANGES).map(([name, fits]) => [name, rows.filter((row) => fits(row.change))]);
  fill(byId("change"), kinds.map(([name, found]) => `${name} (${found.length})`), byId("change").selectedIndex);
  const chosen = kinds[byId("change").selectedIndex][1].sort((a, b) => Math.abs(b.change) - Math.abs(a.change));
  const heading = ["Task", ...steps.map((step) => `Step ${step}`), "Change"].map((text) => element("th", "", text));
  const shown = chosen.slice(0, MAX_ROWS).map(taskRow);
  byId("tasks").replaceChildren(element("table", "rows", element("tr", "", ...heading), ...shown));
  byId("tasks-note").textContent = [
    "Of several samples, the reply nearest to their mean is shown.",
    chosen.length > MAX_ROWS && `These are the first ${MAX_ROWS}.`,
    set.tasks.length < set.written && `This page holds ${set.tasks.length} of ${set.written} tasks.`,
    "All replies are in evaluations/.",
  ].filter(Boolean).join(" ");
}

function showSet() {
  const steps = sets[byId("set").selectedIndex].steps.map(String);
  fill(byId("before"), steps, 0);
  fill(byId("after"), steps, steps.length - 1);
  showTasks();
}

function startEvaluations() {
  byId("evaluations").hidden = document.querySelector("nav [href='#evaluations']").hidden = !sets.length;
  if (!sets.length) return;
  fill(byId("set"), sets.map((set) => set.label), 0);
  byId("set").onchange = showSet;
  byId("before").onchange = byId("after").onchange = byId("change").onchange = showTasks;
  showSet();
}
