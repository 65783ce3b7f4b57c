// The viewer's line to the kernel: its requests, whether they wait, and whether anyone is left to answer.

export const GONE = "The kernel that made this capture has gone. Run the cell again to use the controls.";
const PATIENCE = 400; // Most parts of a capture arrive sooner, and need no word.
const ENDED = ["restarting", "autorestarting", "terminating", "dead"];

/** `notice` is how the last piece of work ended: its `text`, and whether that `isAlarm`. */
export function kernelOf(model, onchange) {
  const connection = model.widget_manager?.kernel; // JupyterLab and Notebook have one.
  const awaited = new Map();
  let isWorking = false;

  function ask(key, message) {
    if (kernel.isGone) return Promise.reject(new Error(GONE));
    const request = { isLate: false };
    const answer = new Promise((resolve, reject) => Object.assign(request, { resolve, reject }));
    const timer = setTimeout(() => onchange(request.isLate = true), PATIENCE);
    awaited.set(key, request);
    model.send({ key, ...message });
    return answer.finally(() => {
      clearTimeout(timer);
      if (awaited.get(key) === request) awaited.delete(key);
      onchange();
    });
  }

  /** A message cannot be taken back, so work is sent only once the kernel has said that no cell is in its way. */
  async function work(name, settings) {
    if (kernel.isBusy()) return;
    [isWorking, kernel.notice] = [true, null];
    onchange();
    try {
      await ask("turn");
      kernel.notice = await ask("work", { work: name, settings });
    } catch (error) {
      kernel.notice = { text: error.message, isAlarm: true };
    }
    isWorking = false;
    onchange();
  }

  /** A working kernel reads no message, so it is interrupted. A cell that is in the way is left to run. */
  function stop() {
    if (model.get("_progress")) return connection.interrupt();
    model.send({ stop: true });
    for (const [key, request] of awaited) if (key !== "work") request.reject(new Error("Stopped."));
  }

  function receive({ key, answer, error }) {
    if (error) awaited.get(key)?.reject(new Error(error));
    else awaited.get(key)?.resolve(answer);
  }

  function end() {
    kernel.isGone = true;
    for (const request of awaited.values()) request.reject(new Error(GONE));
    onchange();
  }

  const follow = (_, status) => ENDED.includes(status) && end();
  const listeners = [["msg:custom", receive], ["change:_progress", onchange], ["comm:close", end], ["comm_live_update", end]];
  for (const [event, listener] of listeners) model.on(event, listener);
  connection?.statusChanged?.connect(follow);
  connection?.disposed?.connect(end);

  const kernel = {
    isGone: Boolean(model.widget_manager) && connection === null,
    notice: null,
    ask,
    work,
    stop,
    canInterrupt: Boolean(connection),
    isBusy: () => isWorking || Boolean(model.get("_progress")),
    isAwaited: () => isWorking || [...awaited.values()].some((request) => request.isLate),
    dismiss: () => onchange(kernel.notice = null),
    leave() {
      for (const [event, listener] of listeners) model.off(event, listener);
      connection?.statusChanged?.disconnect(follow);
      connection?.disposed?.disconnect(end);
    },
  };
  return kernel;
}
