// Puts back the outputs that JupyterLab lost when its page was reloaded. It runs once for the page, and has no view.

const markOf = (output) => output.metadata?.ddp_notebook;
const outputsOf = (cell) => Array.from({ length: cell?.outputs?.length ?? 0 }, (_, index) => cell.outputs.get(index));

function initialize({ model }) {
  const context = model.widget_manager?.context;
  if (!context?.model?.cells) return;
  const page = sessionOf(model);
  const drawn = new Map(); // each output that this page was given, as JSON, by its name

  function restore(execution, isNewest) {
    let cell = findCell(execution);
    const marks = outputsOf(cell).map(markOf).filter(Boolean);
    const isShown = marks.some((each) => each.execution === execution.id);
    // The page hears by itself of the cells that it has sent to the kernel.
    if (execution.session === page || (cell?.executionState === "running" && !isShown)) return;
    const wasSaved = execution.ended && Date.parse(context.contentsModel.last_modified) > 1000 * execution.ended;
    if (wasSaved && (!marks.length || cell.executionCount === execution.number)) return; // or cleared on purpose
    if (!cell && !isNewest) return;
    cell ??= addCell(execution);

    const mark = (name) => ({ ddp_notebook: { execution: execution.id, name: `${execution.id} ${name}` } });
    const extra = (name, data) => ({ output_type: "display_data", data, metadata: mark(name) });
    const outputs = [...execution.outputs];
    // As when a cell is run: an untrusted one would draw no widget, and holds nothing but the kernel's from here on.
    if (!cell.trusted || !isShown) {
      cell.clearExecution();
      cell.trusted = true;
      if (cell.sharedModel.getSource() !== execution.source || !outputs.length) outputs.unshift(extra("note", execution.note));
    }
    if (execution.raised) outputs.push(extra("raised", { "application/vnd.jupyter.stderr": `The cell ended with ${execution.raised}.` }));
    outputs.forEach((output) => put(cell, output));
    cell.executionCount = execution.ended ? execution.number : null;
    cell.executionState = execution.ended ? "idle" : "running";
  }

  function put(cell, output) {
    const [{ name }, json] = [markOf(output), JSON.stringify(output)];
    const index = outputsOf(cell).findIndex((each) => markOf(each)?.name === name);
    if (index < 0) cell.outputs.add(output);
    else if (drawn.get(name) !== json) cell.outputs.set(index, output);
    drawn.set(name, json);
  }

  // A notebook in an old format gets new ids with each load.
  function findCell({ cell: id, source }) {
    const cells = [...context.model.cells].filter((cell) => cell.type === "code");
    return cells.find((cell) => cell.id === id) ?? cells.findLast((cell) => cell.sharedModel.getSource() === source);
  }

  function addCell(execution) {
    context.model.sharedModel.addCell({ cell_type: "code", id: execution.cell, source: execution.source });
    return findCell(execution);
  }

  function endWhatRan() {
    for (const cell of context.model.cells) {
      if (outputsOf(cell).some(markOf)) cell.executionState = "idle";
      outputsOf(cell).forEach((output, index) => {
        if (!markOf(output)?.unfinished) return;
        cell.outputs.set(index, { output_type: "display_data", data: { "text/plain": markOf(output).unfinished }, metadata: {} });
      });
    }
  }

  const restoreAll = (executions) => executions.forEach((each) => restore(each, each === executions.at(-1)));
  model.on("msg:custom", restoreAll);
  whenKernelIsGone(model, endWhatRan);
  if (model.get("newest").some((execution) => execution.session !== page)) {
    context.ready.then(() => (restoreAll(model.get("newest")), model.send(page)));
  }
}

export default { initialize };
