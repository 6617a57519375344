// A trial: its summary, then tabs for the logs and the panels. Only Stop, Stacks and pdb need the kernel.

const ALL = "All ranks";
const STACKS = "Stacks";
const MOST_RANK_TABS = 8;
const ROWS_DRAWN = 300; // of a log, around those in view
const ROW_HEIGHT = 17; // as in widgets.css
const HUES = [210, 285, 165, 35, 315, 95, 250, 190]; // no red, which would read as an error
const CUT_OFF = `<p class="dn-headline dn-warn"><b>!&nbsp;No result: the kernel was restarted or died while this ran</b></p>
  <p class="dn-quiet">Its ranks ended with the kernel. Below is what they had said by then.</p>`;

function render({ model, el }) {
  let chosen = null; // the title of the tab that the user picked
  let stacksAsked = false;
  let rows = []; // the log as HTML
  let shownRank = null;
  let wasRunning = false;
  let awaited = null; // the id of a download
  let hasKernel = true;
  let wasTyping = false;
  const isRunning = () => hasKernel && model.get("running");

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
  const saveLog = button("Download log", "Save the whole log, with the lines that are no longer shown", () => {
    awaited = `${Math.random()}`;
    model.send({ do: "log", rank: shownRank, id: awaited });
  });
  const tools = element("div", { class: "dn-tools" }, picker, filter, saveLog, stacks, stop);
  const bar = element("div", { class: "dn-bar" }, tabs, tools);
  const log = element("div", { class: "dn-log", role: "log", "aria-live": "off", tabindex: 0 });
  const [sheet, drawn] = [element("div"), element("div", { class: "dn-rows" })];
  sheet.append(drawn);
  log.append(sheet);
  log.addEventListener("scroll", drawRows);
  const panel = element("div", { role: "tabpanel" });
  const [said, asking] = [element("pre"), element("code")];
  const answer = element("input", { "aria-label": "Command for pdb", autocomplete: "off", onkeydown: sendAnswer });
  const debuggerBox = element("div", { class: "dn-pdb" }, said, element("label", {}, asking, answer));

  function choose(title) {
    chosen = title;
    drawBody();
    scrollToEnd();
  }

  function scrollToEnd() {
    log.scrollTop = log.scrollHeight;
    drawRows();
  }

  function drawSummary() {
    const parts = model.get("running") && !hasKernel ? [CUT_OFF] : model.get("summary");
    while (summary.children.length > parts.length) summary.lastChild.remove();
    parts.forEach((html, index) => setHTML(summary.children[index] ?? summary.appendChild(element("div")), html));
    root.standIn(!model.get("running"));
    summary.classList.toggle("dn-steady", isRunning());
    stop.hidden = stacks.hidden = !isRunning();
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
    const [ranks, running] = [model.get("ranks"), isRunning()];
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
    saveLog.hidden = log.hidden || !model.get("lines").length;
    shownRank = rank?.[0] ?? null;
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
    rows = model.get("lines").filter(wanted).filter(matches).map(([rank, html]) => `<div>${tag(rank)}${html}</div>`);

    const note = (text) => `<div class="dn-quiet">${text}</div>`;
    const unseen = model.get("unseen").filter(wanted).reduce((sum, [, lines]) => sum + lines, 0);
    if (!rows.length) rows.push(note(words ? "No line matches." : isRunning() ? "No output yet." : "No output."));
    if (unseen) rows.unshift(note(`… ${unseen.toLocaleString("en")} earlier lines: see .ranks[i].log`));
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
    sheet.style.height = `${rows.length * ROW_HEIGHT}px`;
    if (atEnd) scrollToEnd();
    else drawRows();
  }

  // Row by row, so that text can be selected while lines arrive.
  function drawRows() {
    const wanted = Math.floor(log.scrollTop / ROW_HEIGHT / 100 - 1) * 100;
    const first = Math.max(0, Math.min(wanted, rows.length - ROWS_DRAWN));
    const near = rows.slice(first, first + ROWS_DRAWN);
    drawn.style.transform = `translateY(${first * ROW_HEIGHT}px)`;
    while (drawn.children.length > near.length) drawn.lastChild.remove();
    near.forEach((html, index) => setHTML(drawn.children[index] ?? drawn.appendChild(element("div")), html));
  }

  // JupyterLab runs no cell while a prompt is open, even one for which the kernel waits no more.
  function closePrompt() {
    const prompt = !isRunning() && el.closest(".jp-OutputArea")?.querySelector(".jp-Stdin-input");
    if (prompt && wasRunning) prompt.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter", bubbles: true }));
    wasRunning = isRunning();
  }

  // The kernel's own input box opens only on the page that ran the cell.
  function drawPrompt() {
    const { text, earlier } = model.get("prompt");
    const isReached = [undefined, model.get("session")].includes(sessionOf(model));
    if (text) [said.textContent, asking.textContent] = [earlier, text];
    debuggerBox.hidden = isReached || !isRunning() || !asking.textContent;
    asking.parentNode.hidden = !text;
    said.scrollTop = said.scrollHeight;
    if (text && wasTyping) answer.focus({ preventScroll: true });
    if (text) wasTyping = false;
  }

  function sendAnswer(event) {
    if (event.key !== "Enter") return;
    model.send({ do: "answer", number: model.get("prompt").number, text: answer.value });
    [answer.value, wasTyping] = ["", true];
  }

  function loseKernel() {
    hasKernel = false;
    saveLog.disabled = true;
    [drawSummary, drawBody, drawPrompt, closePrompt].forEach((draw) => draw());
  }

  model.on("msg:custom", (content, buffers) => {
    if (content.id !== awaited) return;
    awaited = null;
    download(shownRank === null ? "ranks.log" : `rank-${shownRank}.log`, "text/plain", buffers[0]);
  });
  const root = mount(model, el, summary, bar, log, panel, debuggerBox);
  follow(model, ["summary", "running", "listening"], drawSummary);
  follow(model, ["ranks"], drawPicker);
  follow(model, ["ranks", "panels", "lines", "unseen", "running"], drawBody);
  follow(model, ["prompt", "running"], drawPrompt);
  follow(model, ["running"], closePrompt);
  whenKernelIsGone(model, loseKernel);
  requestAnimationFrame(scrollToEnd);
}

export default { render };
