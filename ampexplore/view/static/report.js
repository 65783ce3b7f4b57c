// Starts the viewer in a report, on a stand-in for a widget's model. It has no kernel to send anything to.
const state = JSON.parse(document.getElementById("state").textContent);

render({
  el: document.getElementById("ampexplore"),
  model: {
    get: (name) => state[name],
    set: (name, value) => { state[name] = value; },
    on: () => {},
  },
});
