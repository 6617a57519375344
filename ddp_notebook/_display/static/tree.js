// The tree of a check. Selecting, zooming and saving happen here; folding and searching ask the kernel.

const KERNEL_GONE = "The kernel has restarted. Run the check again to unfold, search or fix. You can still look, zoom and save.";
const TALLEST = 540;
const MARGIN = 10;
const SHORTEST = 240; // of a canvas that does not show the whole tree
const SMALLEST_FIT = 0.9; // labels are then 12 px high. It is better to pan than to go below that.

// Pans and zooms the SVG inside `canvas`.
class Camera {
  constructor(canvas) {
    Object.assign(this, { canvas, x: 0, y: 0, scale: 1, steered: false, dragged: false });
    canvas.addEventListener("pointerdown", (event) => this.drag(event));
    canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
  }

  get size() {
    const svg = this.canvas.firstElementChild;
    return [svg.width.baseVal.value, svg.height.baseVal.value];
  }

  move(dx, dy) {
    this.x += dx;
    this.y += dy;
    this.canvas.firstElementChild.style.transform = `translate(${this.x}px, ${this.y}px) scale(${this.scale})`;
  }

  // Returns whether all of the tree is in view.
  fit(smallest = SMALLEST_FIT) {
    const [width, height] = this.size;
    const room = this.canvas.clientWidth - 2 * MARGIN;
    const whole = Math.min(1, room / width, (TALLEST - 2 * MARGIN) / height);
    Object.assign(this, { scale: Math.max(whole, smallest), x: MARGIN, y: MARGIN, steered: false });
    this.resize();
    this.move(0, Math.min(0, (TALLEST - 2 * MARGIN - height * this.scale) / 2));
    return whole >= smallest;
  }

  resize() {
    const [width, height] = this.size;
    const needed = height * Math.max(this.scale, SMALLEST_FIT) + 2 * MARGIN;
    const least = width * SMALLEST_FIT > this.canvas.clientWidth ? SHORTEST : 0;
    this.canvas.style.height = `${Math.min(TALLEST, Math.max(least, needed))}px`;
  }

  zoom(factor, x = this.canvas.clientWidth / 2, y = this.canvas.clientHeight / 2) {
    const change = Math.min(4, Math.max(0.05, this.scale * factor)) / this.scale;
    this.scale *= change;
    this.steered = true;
    this.move((x - this.x) * (1 - change), (y - this.y) * (1 - change));
  }

  bringIntoView(shape) {
    const [inner, outer] = [shape.getBoundingClientRect(), this.canvas.getBoundingClientRect()];
    const shift = (low, high) =>
      Math.max(outer[low] + MARGIN - inner[low], Math.min(0, outer[high] - MARGIN - inner[high]));
    this.move(shift("left", "right"), shift("top", "bottom"));
  }

  // A bare wheel is left to scroll the notebook. A pinch arrives as a wheel with Ctrl.
  wheel(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const frame = this.canvas.getBoundingClientRect();
    this.zoom(Math.exp(-event.deltaY / 400), event.clientX - frame.left, event.clientY - frame.top);
  }

  drag(last) {
    if (last.button !== 0) return;
    this.dragged = false;
    const done = new AbortController();
    const moved = (event) => {
      const [dx, dy] = [event.clientX - last.clientX, event.clientY - last.clientY];
      if (!this.dragged && Math.hypot(dx, dy) < 4) return;
      this.dragged = this.steered = true;
      this.move(dx, dy);
      last = event;
    };
    window.addEventListener("pointermove", moved, { signal: done.signal });
    for (const end of ["pointerup", "pointercancel"]) window.addEventListener(end, () => done.abort(), { signal: done.signal });
  }
}

async function copy(source) {
  try {
    await navigator.clipboard.writeText(source.textContent);
    return true;
  } catch {
    // Pages served over plain HTTP, and Colab's frames, have no clipboard API.
    getSelection().selectAllChildren(source);
    return document.execCommand("copy");
  }
}

function render({ model, el }) {
  let drawing, stops; // `stops` holds the ids of nodes and stubs, in the keyboard's order
  let selected = null;
  let searched = { words: "", step: 0 };
  let impatience;

  const headline = element("div");
  const verdict = element("div", { class: "dn-verdict" });
  const status = element("span", { class: "dn-quiet", role: "status" });
  const canvas = element("div", { class: "dn-canvas", role: "tree", "aria-label": "Objects", onclick, onkeydown });
  const camera = new Camera(canvas);
  const detail = element("div", { class: "dn-detail", "aria-live": "polite", hidden: "" });
  const titles = model.get("transports");
  const transports = tabList("Transport", (title) =>
    ask({ do: "switch", transport: Object.keys(titles).find((name) => titles[name] === title) }),
  );
  const search = element("input", { type: "search", placeholder: "Search (name or type)", "aria-label": "Search" });
  const save = (format, type) =>
    button(format.toUpperCase(), `Save as ${format.toUpperCase()}`, () =>
      download(`${drawing.transport}.${format}`, type, drawing.files[format]),
    );
  const reset = button("Reset", "Fold back to the culprits", () => ((selected = null), ask({ do: "reset" })));
  const fixer = button("Fix", "Work out a cell that mends it. Nothing changes until you run that.", () => {
    ask({ do: "fix" }, "proving a fix…");
  });
  const fix = element("div", { class: "dn-detail dn-fix", hidden: "" });
  const notice = element("p", { class: "dn-warn", role: "alert", hidden: "" }, KERNEL_GONE);
  const tools = element(
    "div", { class: "dn-tools" },
    status, search, ...(model.get("can_fix") ? [fixer] : []),
    button("−", "Zoom out (-)", () => camera.zoom(0.8)),
    button("+", "Zoom in (+)", () => camera.zoom(1.25)),
    button("Fit", "Show the whole tree (0)", () => camera.fit(0)),
    reset,
    save("svg", "image/svg+xml"),
    save("dot", "text/vnd.graphviz"),
  );
  const toolbar = element("div", { class: "dn-bar" }, transports, tools);
  const legend = element(
    "div", { class: "dn-bar dn-legend" },
    ...model.get("legend").map(([name, meaning]) => element("span", { class: name }, meaning)),
    element("span", {}, "⇢ shared · sizes: tensors"),
  );

  const shape = (id) => canvas.querySelector(`[data-id="${id}"]`);
  const nodeOf = (id) => drawing.nodes.find((node) => node.index === Number(id.replace(/\D+/, "")));

  function ask(request, waiting = "waiting for the kernel…") {
    if (!notice.hidden) return;
    model.send(request);
    clearTimeout(impatience);
    impatience = setTimeout(() => (status.textContent = waiting), 700);
  }

  function loseKernel() {
    clearTimeout(impatience);
    status.textContent = "";
    notice.hidden = false;
    for (const control of [search, fixer, reset, ...transports.children]) control.disabled = true;
  }

  function showFix() {
    const { told, cell } = model.get("fix");
    if (!told) return;
    const [body, source] = [element("div"), element("pre", {}, cell)];
    setHTML(body, told);
    const copier = button("Copy cell", "Copy it, to paste into a new cell", async () => {
      copier.textContent = (await copy(source)) ? "Copied" : "Press Ctrl+C";
    });
    fix.replaceChildren(body, ...(cell ? [element("div", { class: "dn-bar" }, copier), source] : []));
    fix.hidden = false;
  }

  // As much of the tree as can be read, with what matters most in view.
  function frame() {
    const isWhole = camera.fit();
    const culprits = drawing.nodes.filter((node) => node.faulty).sort((a, b) => a.finding - b.finding);
    const target = stops.includes(selected) ? selected : culprits.length && `n${culprits[0].index}`;
    if (!isWhole && target) camera.bringIntoView(shape(target));
    return isWhole;
  }

  function select(id, focus = true) {
    selected = id;
    for (const stop of stops) {
      shape(stop).setAttribute("aria-selected", stop === id);
      shape(stop).setAttribute("tabindex", stop === (id ?? stops[0]) ? 0 : -1);
    }
    detail.hidden = id === null;
    if (id === null) return;
    if (focus) shape(id).focus({ preventScroll: true });
    camera.bringIntoView(shape(id));
    describe(nodeOf(id));
  }

  function describe(node) {
    const path = element("code", { class: "dn-path" }, node.path);
    const copier = button("Copy path", "Copy this path (c)", async () => {
      copier.textContent = (await copy(path)) ? "Copied" : "Press Ctrl+C";
    });
    const body = element("div");
    setHTML(body, node.detail);
    const links = node.links.map(([label, target, index]) =>
      button(`${label} ⇢ ${target}`, "Go to this shared object", () => ask({ do: "reveal", node: index })),
    );
    const head = element("div", { class: "dn-bar" }, path, element("div", { class: "dn-tools" }, copier));
    detail.replaceChildren(head, body, ...(links.length ? [element("div", { class: "dn-bar" }, ...links)] : []));
  }

  function toggle(id) {
    const node = nodeOf(id);
    if (node.open && !id.startsWith("more")) ask({ do: "fold", node: node.index });
    else if (node.more) ask({ do: "unfold", node: node.index });
  }

  // A first click never folds, and on a culprit it only shows the fix.
  function onclick(event) {
    const id = event.target.closest(".node")?.dataset.id;
    if (!id || camera.dragged) return;
    const node = nodeOf(id);
    if (id === selected || id.startsWith("more") || !(node.open || node.faulty)) toggle(id);
    select(id);
  }

  function onkeydown(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const id = selected ?? stops[0];
    const [node, isStub, at] = [nodeOf(id), id.startsWith("more"), stops.indexOf(id)];
    const go = (index) => select(stops[Math.max(0, Math.min(stops.length - 1, index))]);
    const press = () => (select(id), toggle(id));
    const action = {
      ArrowDown: () => go(at + 1),
      ArrowUp: () => go(at - 1),
      Home: () => go(0),
      End: () => go(Infinity),
      ArrowRight: () => (node.open && !isStub ? go(at + 1) : press()),
      ArrowLeft: () => (node.open && !isStub ? press() : select(`n${isStub ? node.index : (node.parent ?? 0)}`)),
      Enter: press,
      " ": press,
      "+": () => camera.zoom(1.25),
      "=": () => camera.zoom(1.25),
      "-": () => camera.zoom(0.8),
      0: () => camera.fit(0),
      "/": () => search.focus(),
      c: () => detail.querySelector("button")?.click(),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  }

  search.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !search.value.trim()) return;
    event.preventDefault();
    const step = search.value === searched.words ? searched.step + (event.shiftKey ? -1 : 1) : 0;
    searched = { words: search.value, step };
    ask({ do: "search", ...searched });
  });

  function label() {
    // Ids would clash between two trees on one page.
    for (const named of canvas.querySelectorAll("[id]")) {
      named.dataset.id = named.id;
      named.removeAttribute("id");
    }
    const top = (id) => Number(shape(id).querySelector("text").getAttribute("y"));
    const below = (index) => drawing.nodes.filter((each) => each.parent === index).map((each) => `n${each.index}`);
    const walk = (id) => {
      if (id.startsWith("more")) return [id];
      const { index } = nodeOf(id);
      const children = [...below(index), `more${index}`].filter(shape).sort((a, b) => top(a) - top(b));
      return [id, ...children.flatMap(walk)];
    };
    stops = drawing.nodes.length ? walk("n0") : [];
    for (const id of stops) {
      const [node, isStub] = [nodeOf(id), id.startsWith("more")];
      shape(id).setAttribute("role", "treeitem");
      shape(id).setAttribute("aria-level", node.level + isStub);
      shape(id).setAttribute("aria-label", isStub ? `more in ${node.path}` : node.name);
      if (!isStub && (node.open || node.more)) shape(id).setAttribute("aria-expanded", node.open);
    }
  }

  function draw() {
    const hadFocus = canvas.contains(document.activeElement);
    const sameTree = drawing?.transport === model.get("drawing").transport;
    const anchor = sameTree && selected && `n${nodeOf(selected).index}`;
    const before = anchor && shape(anchor).getBoundingClientRect();
    drawing = model.get("drawing");
    clearTimeout(impatience);
    status.textContent = drawing.found;
    transports.update(Object.values(titles), titles[drawing.transport]);
    setHTML(verdict, drawing.verdict ?? "");
    canvas.innerHTML = drawing.svg;
    label();
    const [scale, steered] = [camera.scale, camera.steered];
    if ((!frame() || steered) && anchor && shape(anchor)) {
      // Too large to show whole: keep what was clicked where it was.
      Object.assign(camera, { scale, steered });
      camera.resize();
      camera.move(0, 0);
      const after = shape(anchor).getBoundingClientRect();
      camera.move(before.left - after.left, before.top - after.top);
      const opened = drawing.nodes.filter((node) => `n${node.parent}` === anchor);
      opened.reverse().forEach((node) => camera.bringIntoView(shape(`n${node.index}`)));
    }
    const wanted = [drawing.select === null ? null : `n${drawing.select}`, sameTree && selected, anchor];
    select(wanted.find((id) => stops.includes(id)) ?? null, hadFocus);
  }

  setHTML(headline, model.get("headline"));
  mount(model, el, headline, toolbar, notice, fix, verdict, canvas, legend, detail);
  follow(model, ["drawing"], draw);
  follow(model, ["fix"], showFix);
  whenKernelIsGone(model, loseKernel);
  // The canvas has no width until it is on the page, and the page may be resized.
  let width = 0;
  const resized = new ResizeObserver(() => {
    if (canvas.clientWidth !== width && !camera.steered) requestAnimationFrame(frame);
    width = canvas.clientWidth;
  });
  resized.observe(canvas);
  return () => resized.disconnect();
}

export default { render };
