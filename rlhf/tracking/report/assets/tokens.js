// A run of tokens as coloured text. episodes.py says what a token is.

const [TEXT, ID, LOGPROB, VERSION, ADVANTAGE, GAP] = [0, 1, 2, 3, 4, 5];
// Below this a gap is rounding in fp32, and should not look like trouble.
const LEAST_GAP_SCALE = 1e-3;

const isRemark = (token) => typeof token === "string";
const isAction = (token) => !isRemark(token) && token.length > LOGPROB;

// The field that gives the colour, and the size at which the colour is full, within one group.
function colouringOf(name, episodes) {
  const field = { advantage: ADVANTAGE, gap: GAP }[name];
  const sizes = episodes.flatMap((each) => each.tokens.filter(isAction).map((token) => token[field] ?? null));
  const known = sizes.filter((size) => size !== null).map(Math.abs);
  return { name, field, known: known.length > 0, full: largest(known, name === "gap" ? LEAST_GAP_SCALE : 0) };
}

// The square root keeps small values visible beside one large one.
function tint(name, strength) {
  const colour = `var(--${name}-${strength < 0 ? "low" : "high"})`;
  return `color-mix(in srgb, ${colour} ${Math.round(Math.sqrt(Math.abs(strength)) * 55)}%, transparent)`;
}

// The tokens of a character that is split over several share one span.
function tokenSpan(tokens, { name, field, full }) {
  const actions = tokens.filter(isAction);
  const text = tokens.map((token) => token[TEXT]).join("") || "\u00b7";
  // A line break has no width to colour, so an action's gets a sign.
  const span = element("span", "context", actions.length ? text.replaceAll("\n", "\u21b5\n") : text);
  span.tokens = tokens;
  if (!actions.length) return span;
  const values = actions.map((token) => token[field] ?? null).filter((value) => value !== null);
  span.className = name === "mask" ? "action masked" : values.length ? "action" : "action unknown";
  const strongest = values.reduce((a, b) => (Math.abs(b) > Math.abs(a) ? b : a), 0);
  if (strongest) span.style.background = tint(name, strongest / full);
  return span;
}

function tokenRows(token) {
  const text = token[TEXT] ? `"${token[TEXT].replaceAll("\n", "\\n")}"` : "part of a character";
  const heading = `${text}  id ${token[ID]}`;
  if (!isAction(token)) return [heading, ["context", "no loss"]];
  return [
    heading,
    ["advantage", number(token[ADVANTAGE])],
    ["sampler's log-probability", number(token[LOGPROB])],
    ["learner less sampler", token[GAP] === null ? "not measured" : number(token[GAP])],
    ["policy version", String(token[VERSION])],
  ];
}

function tokenText(tokens, colouring) {
  const text = element("div", "text");
  let waiting = [];
  tokens.forEach((token, index) => {
    if (isRemark(token)) return text.append(element("p", "note remark", token));
    waiting.push(token);
    if (!token[TEXT] && Array.isArray(tokens[index + 1])) return;
    text.append(tokenSpan(waiting, colouring));
    waiting = [];
  });
  followTokens(text);
  return text;
}

function followTokens(text) {
  let current = null;
  function moveTo(span) {
    current?.classList.remove("current");
    current = span?.tokens ? span : null;
    if (!current) return hideTooltip();
    current.classList.add("current");
    const box = current.getClientRects()[0] ?? current.getBoundingClientRect();
    showTooltip(box.left, box.top + 10, current.tokens.flatMap(tokenRows));
  }
  text.tabIndex = 0;
  text.onpointermove = (event) => moveTo(event.target);
  text.onpointerleave = text.onblur = () => moveTo(null);
  text.onkeydown = (event) => {
    if (!arrowOf(event)) return;
    event.preventDefault();
    const spans = [...text.querySelectorAll("span")];
    const span = spans[clamp(spans.indexOf(current) + arrowOf(event), 0, spans.length - 1)];
    span?.scrollIntoView({ block: "nearest" });
    moveTo(span);
  };
}

function colourScale({ name, known, full }) {
  if (name === "mask") return [swatch("var(--mask)"), "Actions carry loss. Grey text is context."];
  if (!known) return [name === "gap" ? "The learner measured none of these." : "These have no advantages."];
  if (!full) return ["Every advantage in this group is 0."];
  const ramp = element("i", "ramp");
  ramp.style.background = `linear-gradient(to right, ${tint(name, -1)}, transparent, ${tint(name, 1)})`;
  const meaning = name === "gap" ? "learner's log-probability less sampler's" : "advantage";
  return [number(-full, 3), ramp, `+${number(full, 3)} ${meaning}`];
}
