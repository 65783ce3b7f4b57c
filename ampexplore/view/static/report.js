// Starts the viewer in a report, on a stand-in for a widget's model.
const state = JSON.parse(document.getElementById("state").textContent);
const events = new EventTarget();
const changed = new Set();

render({
  el: document.getElementById("ampexplore"),
  model: {
    get: (name) => state[name],
    set: (name, value) => {
      if (state[name] !== value) changed.add(name);
      state[name] = value;
    },
    on: (event, listener) => events.addEventListener(event, listener),
    save_changes: () => {
      const names = [...changed];
      changed.clear();
      for (const name of names) events.dispatchEvent(new Event(`change:${name}`));
    },
  },
});
