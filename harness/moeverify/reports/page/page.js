// Brings the page to life. Its state is in the address, so that a link to a view can be shared.

document.documentElement.classList.add("scripted");

// As in #results?status=mismatch&launches-1.kernel=mine&tab=arch-1. The table of results needs no prefix.
let [place, state] = ["", new URLSearchParams()];
const views = new Map();
const shownViews = new Map();

const keyOf = (id, name) => (id === "results" ? name : `${id}.${name}`);
const ownerOf = (key) => (key === "tab" ? "" : key.includes(".") ? key.split(".")[0] : "results");
const address = () => `#${place}${state.size ? `?${state}` : ""}`;

function viewOf(id) {
  const own = [...state].filter(([key]) => ownerOf(key) === id);
  return Object.fromEntries(own.map(([key, value]) => [key.slice(keyOf(id, "").length), value]));
}

function store(id, view) {
  state = new URLSearchParams([...state].filter(([key]) => ownerOf(key) !== id));
  for (const [name, value] of Object.entries(view)) if (value) state.set(keyOf(id, name), value);
}

function render() {
  const panel = all(".panel").find((one) => one.id === state.get("tab")) ?? document.querySelector(".panel");
  for (const one of all(".panel")) one.hidden = one !== panel;
  for (const tab of all(".tabs a")) tab.ariaCurrent = tab.hash === `#${panel.id}` ? "true" : null;
  for (const [id, shown] of views) {
    const text = JSON.stringify(viewOf(id));
    if (shownViews.get(id) !== text) shown.show(viewOf(id));
    shownViews.set(id, text);
  }
}

// For a table or a chart to call when the reader changes it. A reload then comes back to it.
const changeOf = (id) => (view) => {
  store(id, view);
  place = id;
  history.replaceState(null, "", address());
  render();
};

function arrive() {
  const target = document.getElementById(place);
  if (target?.closest(".panel")) state.set("tab", target.closest(".panel").id);
  render();
  if (!target) return;
  for (let fold = target.closest("details"); fold; fold = fold.parentNode.closest("details")) fold.open = true;
  target.scrollIntoView();
  const focusable = target.matches("details") ? target.firstElementChild : filled(target, { tabindex: -1 }, []);
  focusable.focus({ preventScroll: true });
}

function readAddress() {
  const [id, query] = location.hash.slice(1).split("?");
  [place, state] = [id, new URLSearchParams(query)];
  arrive();
}

// With a view, it replaces that of the table which it leads to. All others stay as they are.
function go(id, view) {
  if (view) store(id, view);
  place = id;
  arrive();
  if (location.hash !== address()) history.pushState(null, "", address());
}

async function copy(control) {
  const code = control.previousElementSibling;
  let isCopied = true;
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    // A CI server's plain HTTP has no clipboard interface.
    getSelection().selectAllChildren(code);
    isCopied = document.execCommand("copy");
  }
  control.textContent = isCopied ? "Copied" : "Selected";
  setTimeout(() => (control.textContent = "Copy"), 1500);
}

for (const holder of all(".grid")) {
  const id = holder.id || holder.closest("section").id;
  views.set(id, new Grid(holder, changeOf(id)));
}
all(".chart").forEach((figure, number) => {
  figure.id = `chart-${number}`;
  const mountIt = figure.matches(".accuracy") ? mountAccuracy : mountFigure;
  views.set(figure.id, mountIt(figure, changeOf(figure.id), go, views.get("results")));
});

document.addEventListener("click", (event) => {
  if (event.target.matches(".copy")) copy(event.target);
  const link = event.target.closest("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const [id, query] = link.hash.slice(1).split("?");
  const entries = [...new URLSearchParams(query)].map(([key, value]) => [key.slice(keyOf(id, "").length), value]);
  go(id, query && Object.fromEntries(entries));
});
addEventListener("popstate", readAddress);
readAddress();
