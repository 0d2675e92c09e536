// The list of runs, which is the legend of every chart, and the start of the page.

function runSwitch(run) {
  const box = Object.assign(element("input"), { type: "checkbox", checked: true });
  box.style.accentColor = run.colour;
  box.onchange = () => {
    run.shown = box.checked;
    repaintCharts();
    showTimes();
  };
  const facts = element("span", "note", run.facts.filter((fact) => fact !== run.name).join(" \u00b7 "));
  return element("label", "card", box, element("b", "", run.name), facts);
}

function switchTheme() {
  const { style } = document.documentElement;
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  style.colorScheme = (style.colorScheme || preferred) === "dark" ? "light" : "dark";
}

document.title = `${runs.map((run) => run.name).join(", ")} \u00b7 rlhf report`;
byId("runs").append(...runs.map(runSwitch));
byId("theme").onclick = switchTheme;
addEventListener("keydown", (event) => event.key === "Escape" && hideTooltip());
addEventListener("wheel", hideTooltip, { passive: true });
startCurves();
showTimes();
startEpisodes();
startEvaluations();
showRecipes();
showInstructions();
