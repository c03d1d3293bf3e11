// One action of the visitor makes one entry in the browser's history, so that Back undoes it with one press.
// Streamlit would add an entry for each value that it writes to the URL, even for a default that a page fills in.
if (!Object.hasOwn(history, "pushState")) {
  let acted = false;
  for (const action of ["pointerdown", "keydown", "click"]) addEventListener(action, () => (acted = true), true);
  addEventListener("popstate", () => (acted = false));
  history.pushState = (state, title, url) => {
    History.prototype[acted ? "pushState" : "replaceState"].call(history, state, title, url);
    acted = false;
  };
}
