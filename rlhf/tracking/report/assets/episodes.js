// The episode browser: one group of one step of one run, side by side.

const LONG_EPISODE = 500; // tokens; such a card is laid out only when it is in view
const MOVES = { "[": ["step", -1], "]": ["step", 1], ",": ["group", -1], ".": ["group", 1] };

const chosenRun = () => runs[byId("run").selectedIndex];
const chosenStep = () => chosenRun().episodes.steps[byId("step").selectedIndex];

function fill(select, labels, index) {
  select.replaceChildren(...labels.map((label) => new Option(label)));
  select.selectedIndex = clamp(index, 0, labels.length - 1);
  select.disabled = !labels.length;
}

function groupLabel(group) {
  if (group[0].side) return `${group[0].group}: ${group.map((episode) => episode.side).join(" and ")}`;
  const rewards = group.map((episode) => episode.reward).filter((reward) => reward !== null);
  const range = new Set([smallest(rewards), largest(rewards)].map((reward) => number(reward, 3)));
  return rewards.length ? `${group[0].group}: reward ${[...range].join(" to ")}` : String(group[0].group);
}

// How many tokens of context all the episodes open with. A character is not cut in two.
function sharedLength(group) {
  const [first, ...others] = group.map((episode) => episode.tokens).filter((tokens) => tokens.length);
  const isShared = (token, index) =>
    [token, ...others.map((tokens) => tokens[index])].every(
      (each) => Array.isArray(each) && !isAction(each) && each[ID] === token[ID],
    );
  if (!first) return 0;
  let length = 0;
  while (length < first.length && isShared(first[length], length)) length += 1;
  while (length && !first[length - 1][TEXT]) length -= 1;
  return length;
}

function episodeCard(episode, shared, colouring) {
  const fact = (label, value) => element("span", "", `${label} `, element("b", "", value));
  const score = episode.reward === null ? episode.error && "unscored" : number(episode.reward);
  const reward = (!episode.side || episode.components.length) && score; // otherwise it only says which side this is
  const facts = [
    episode.advantage !== null && fact("advantage", number(episode.advantage, 3)),
    episode.greedy_reward !== null && fact("greedy", number(episode.greedy_reward)),
    ...episode.components.map(([name, value]) => fact(name, number(value))),
    episode.actions && fact("tokens", String(episode.actions)),
  ];
  return element(
    "article",
    episode.tokens.length - shared > LONG_EPISODE ? "card long" : "card",
    element(
      "h3",
      "",
      element("span", "note", `#${episode.sample}`),
      episode.side && element("span", episode.side === "chosen" ? "better" : "worse", episode.side),
      reward && element("span", "reward", episode.reward === null ? reward : `reward ${reward}`),
      element("span", episode.finish === "stop" ? "badge" : "badge limit", episode.finish),
    ),
    episode.error && element("p", "error", episode.error),
    episode.images.length && element("div", "images", ...episode.images.map(picture)),
    episode.tokens.length
      ? tokenText(episode.tokens.slice(shared), colouring)
      : element("div", "text", episode.text),
    element("div", "facts note", ...facts),
  );
}

function picture(source, index) {
  return Object.assign(element("img", ""), { src: source, alt: `Image ${index + 1} of this episode` });
}

function showGroup() {
  const group = chosenStep()?.groups[byId("group").selectedIndex] ?? [];
  const colouring = colouringOf(document.querySelector("#colouring :checked").value, group);
  const shared = sharedLength(group);
  hideTooltip();
  byId("shared").replaceChildren();
  if (shared) {
    const { task, source, tokens } = group.find((episode) => episode.tokens.length);
    const about = [`task ${task}`, source, `${shared} tokens`].filter(Boolean).join(" \u00b7 ");
    const prompt = tokenText(tokens.slice(0, shared), colouring);
    const heading = element("h3", "", "Prompt", element("span", "note", about));
    byId("shared").append(element("div", "card", heading, prompt));
    prompt.scrollTop = prompt.scrollHeight; // the question comes last
  }
  if (group[0]?.answer) {
    const card = byId("shared").firstChild ?? byId("shared").appendChild(element("div", "card"));
    card.append(element("div", "facts note", element("span", "", "answer ", element("b", "", group[0].answer))));
  }
  byId("cards").replaceChildren(...group.map((episode) => episodeCard(episode, shared, colouring)));
  byId("scale").replaceChildren(...(group.length ? colourScale(colouring) : []));
}

function leftOut() {
  const [{ written, steps }, step] = [chosenRun().episodes, chosenStep()];
  if (!step) return "This run has written no episodes. tracking.episodes_per_step may be 0.";
  const held = step.groups.flat().length;
  const parts = [
    steps.length < written && `${steps.length} of the run's ${written} steps`,
    held < step.written && `${held} of the ${step.written} episodes written for this step`,
  ].filter(Boolean);
  return parts.length ? `This page holds ${parts.join(", and ")}. The rest are in episodes/.` : "";
}

function showStep() {
  fill(byId("group"), chosenStep()?.groups.map(groupLabel) ?? [], byId("group").selectedIndex);
  byId("episodes-note").textContent = leftOut();
  showGroup();
}

// Another run opens at the nearest step, so that the two can be compared.
function showRun() {
  const steps = chosenRun().episodes.steps.map((each) => each.step);
  const wanted = Number(byId("step").value) || steps.at(-1);
  const distances = steps.map((step) => Math.abs(step - wanted));
  fill(byId("step"), steps.map(String), distances.indexOf(smallest(distances)));
  showStep();
}

function browseByKey(event) {
  const isShortcut = event.metaKey || (event.ctrlKey && !event.altKey); // AltGr, which types [, is both
  if (isShortcut || event.target === byId("filter")) return;
  const [name, move] = MOVES[event.key] ?? [];
  if (name) {
    const select = byId(name);
    select.selectedIndex = clamp(select.selectedIndex + move, 0, select.length - 1);
    select.onchange();
  } else if (event.key === "c") {
    const choices = [...document.querySelectorAll("#colouring input")];
    choices[(choices.findIndex((choice) => choice.checked) + 1) % choices.length].click();
  }
}

function startEpisodes() {
  fill(byId("run"), runs.map((run) => run.name), runs.findIndex((run) => run.episodes.steps.length));
  byId("run").onchange = showRun;
  byId("step").onchange = showStep;
  byId("group").onchange = byId("colouring").onchange = showGroup;
  addEventListener("keydown", browseByKey);
  showRun();
}
