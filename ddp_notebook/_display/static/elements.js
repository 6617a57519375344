// Shared by the widgets: this file is put in front of each one's own script.
// Text goes into the page as text nodes. `innerHTML` only ever takes what the kernel has escaped.

function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) made.addEventListener(name.slice(2), value);
    else made.setAttribute(name, value);
  }
  made.append(...children);
  return made;
}

function button(text, title, onclick) {
  return element("button", { type: "button", title, onclick }, text);
}

function download(name, type, content) {
  const href = URL.createObjectURL(new Blob([content], { type }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10000);
}

const drawnHTML = new WeakMap();

// Leaves unchanged content alone, so that a selection or an opened <details> in it survives.
function setHTML(target, html) {
  if (drawnHTML.get(target) !== html) target.innerHTML = html;
  drawnHTML.set(target, html);
}

// A row of tabs that the arrow keys move through. Its buttons are replaced only when the titles change.
function tabList(label, choose) {
  const list = element("div", { class: "dn-tabs", role: "tablist", "aria-label": label });
  let drawn = "";
  list.addEventListener("keydown", (event) => {
    const side = { ArrowLeft: "previousElementSibling", ArrowRight: "nextElementSibling" }[event.key];
    event.target[side]?.focus();
    event.target[side]?.click();
  });
  list.update = (titles, chosen) => {
    if (JSON.stringify(titles) !== drawn) {
      drawn = JSON.stringify(titles);
      const tab = (title) => element("button", { type: "button", role: "tab", onclick: () => choose(title) }, title);
      list.replaceChildren(...titles.map(tab));
    }
    titles.forEach((title, index) => {
      list.children[index].setAttribute("aria-selected", title === chosen);
      list.children[index].tabIndex = title === chosen || (index === 0 && !titles.includes(chosen)) ? 0 : -1;
    });
  };
  return list;
}

// Puts a widget on the page. It stands in for its static twin once it has all that the twin has, and else gives way.
function mount(model, el, ...children) {
  const [twin, style] = [model.get("twin"), element("style")];
  // Without this attribute, JupyterLab takes keys such as the arrows for its own commands.
  const attributes = { class: `dn dn-live mathjax_ignore of-${twin}`, "data-lm-suppress-shortcuts": "true" };
  const root = element("div", attributes, style, ...children);
  root.standIn = (isWhole) => {
    const rule = `.unended-${twin}, ${isWhole ? `.${twin}` : `body:has(.${twin}) .of-${twin}`} { display: none; }`;
    if (style.textContent !== rule) style.textContent = rule;
  };
  root.standIn(true);
  el.append(root);
  return root;
}

// Calls `draw` now, and once for each update from the kernel that changes any of `names`.
function follow(model, names, draw) {
  let queued = false;
  const changed = () => {
    if (!queued) queueMicrotask(() => ((queued = false), draw()));
    queued = true;
  };
  names.forEach((name) => model.on(`change:${name}`, changed));
  draw();
}

// The widget manager tells its models of a restart that the user asked for. Of a crash, only the kernel's status tells.
function whenKernelIsGone(model, react) {
  model.on("comm_live_update", react);
  model.on("comm:close", react);
  const kernel = model.widget_manager?.kernel;
  kernel?.statusChanged?.connect((_, status) => /restarting|terminating|dead/.test(status) && react());
  kernel?.disposed?.connect(() => react());
}

// What the kernel knows this page by. Only JupyterLab and its kin say.
function sessionOf(model) {
  return model.widget_manager?.kernel?.clientId;
}
