// A trial: its summary, then tabs for the logs and the panels. Only Stop and Stacks need the kernel.

const ALL = "All ranks";
const STACKS = "Stacks";
const MOST_RANK_TABS = 8;
const HUES = [210, 285, 165, 35, 315, 95, 250, 190]; // no red, which would read as an error

function render({ model, el }) {
  let chosen = null; // the title of the tab that the user picked
  let stacksAsked = false;

  const summary = element("div");
  const tabs = tabList("Logs and panels", choose);
  const picker = element("select", { "aria-label": "Rank", onchange: () => choose(picker.value || ALL) });
  const filter = element("input", { type: "search", placeholder: "Filter the log", "aria-label": "Filter", oninput: drawBody });
  const stacks = button("Take stacks", "Show where every rank is now", () => {
    model.send({ do: "stacks" });
    stacksAsked = true;
    choose(STACKS);
  });
  const stop = button("■ Stop", "End the trial, and keep its logs and stacks", () => {
    model.send({ do: "stop" });
    stop.textContent = "Stopping…";
  });
  stop.className = "dn-stop";
  const tools = element("div", { class: "dn-tools" }, picker, filter, stacks, stop);
  const bar = element("div", { class: "dn-bar" }, tabs, tools);
  const log = element("div", { class: "dn-log", role: "log", "aria-live": "off", tabindex: 0 });
  const panel = element("div", { role: "tabpanel" });

  function choose(title) {
    chosen = title;
    drawBody();
    log.scrollTop = log.scrollHeight;
  }

  function drawSummary() {
    const parts = model.get("summary");
    while (summary.children.length > parts.length) summary.lastChild.remove();
    parts.forEach((html, index) => setHTML(summary.children[index] ?? summary.appendChild(element("div")), html));
    summary.classList.toggle("dn-steady", model.get("running"));
    stop.hidden = stacks.hidden = !model.get("running");
    stop.disabled = stacks.disabled = !model.get("listening");
    if (stop.disabled) stop.title = stacks.title = "This kernel cannot hear buttons while it runs. Interrupt it instead.";
  }

  function drawPicker() {
    const nodes = new Map();
    for (const [, name, node] of model.get("ranks")) {
      if (!nodes.has(node)) nodes.set(node, element("optgroup", { label: node || "this machine" }));
      nodes.get(node).append(element("option", {}, name));
    }
    picker.replaceChildren(element("option", { value: "" }, "one rank…"), ...nodes.values());
  }

  function drawBody() {
    const [ranks, running] = [model.get("ranks"), model.get("running")];
    const panels = new Map(model.get("panels").map(([title, html]) => [title, html]));
    if (stacksAsked && running && !panels.has(STACKS)) panels.set(STACKS, "<p>Asking the ranks…</p>");
    const names = ranks.map(([, name]) => name);
    const urgent = model.get("panels").find(([, , open]) => open && !running)?.[0];
    const current = [ALL, ...names, ...panels.keys()].includes(chosen) ? chosen : (urgent ?? ALL);
    const rank = ranks.find(([, name]) => name === current);

    picker.hidden = ranks.length <= MOST_RANK_TABS;
    picker.value = rank ? current : "";
    tabs.update([ALL, ...(picker.hidden && names.length > 1 ? names : []), ...panels.keys()], current);
    log.hidden = filter.hidden = panels.has(current);
    panel.hidden = !log.hidden;
    bar.hidden = !running && !panels.size && !model.get("lines").length;
    if (log.hidden) setHTML(panel, panels.get(current));
    else if (bar.hidden) log.hidden = true;
    else drawLog(rank?.[0]);
  }

  function drawLog(only) {
    const wanted = ([rank]) => only === undefined || rank === only;
    const names = new Map(model.get("ranks").map(([rank, name]) => [rank, name]));
    const widest = Math.max(0, ...[...names.values()].map((name) => name.length));
    const tag = (rank) => {
      const name = (names.get(rank) ?? `${rank}`).padEnd(widest + 2);
      return only === undefined ? `<span class="dn-tag" style="--dn-turn:${HUES[rank % HUES.length]}">${name}</span>` : "";
    };
    // A line is escaped HTML, so the words are escaped in the same way before they are looked for.
    const words = element("span", {}, filter.value.toLowerCase()).innerHTML;
    const matches = ([, html]) => !words || html.replace(/<[^>]*>/g, "").toLowerCase().includes(words);
    const rows = model.get("lines").filter(wanted).filter(matches).map(([rank, html]) => `<div>${tag(rank)}${html}</div>`);

    const note = (text) => `<div class="dn-quiet">${text}</div>`;
    const unseen = model.get("unseen").filter(wanted).reduce((sum, [, lines]) => sum + lines, 0);
    if (!rows.length) rows.push(note(words ? "No line matches." : model.get("running") ? "No output yet." : "No output."));
    if (unseen) rows.unshift(note(`… ${unseen.toLocaleString("en")} earlier lines: see .ranks[i].log`));
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
    // Row by row, so that text can be selected while lines arrive.
    while (log.children.length > rows.length) log.lastChild.remove();
    rows.forEach((html, index) => setHTML(log.children[index] ?? log.appendChild(element("div")), html));
    if (atEnd) log.scrollTop = log.scrollHeight;
  }

  mount(model, el, summary, bar, log, panel);
  follow(model, ["summary", "running", "listening"], drawSummary);
  follow(model, ["ranks"], drawPicker);
  follow(model, ["ranks", "panels", "lines", "unseen", "running"], drawBody);
  requestAnimationFrame(() => (log.scrollTop = log.scrollHeight));
}

export default { render };
