// Brings the page to life. Its state is in the address, so that a link to a view can be shared.

document.documentElement.classList.add("scripted");

const grids = new Map(all(".grid").map((holder) => [holder.dataset.title, new Grid(holder)]));
const results = grids.get("Results");
all(".chart:not(.accuracy)").forEach(mountFigure);
all(".chart.accuracy").forEach((figure) => mountAccuracy(figure, results, showResults));

function showPanel(shown) {
  for (const panel of all(".panel")) panel.hidden = panel !== shown;
  for (const tab of all(".tabs a")) tab.ariaCurrent = tab.hash === `#${shown.id}` ? "true" : null;
}

function follow() {
  const [id, query] = location.hash.slice(1).split("?");
  const target = document.getElementById(id);
  if (!target) return;
  if (query) results?.select(Object.fromEntries(new URLSearchParams(query)));
  if (target.closest(".panel")) showPanel(target.closest(".panel"));
  for (let fold = target.closest("details"); fold; fold = fold.parentNode.closest("details")) fold.open = true;
  target.scrollIntoView();
}

function showResults(filters) {
  location.hash = `results?${new URLSearchParams(filters)}`;
  follow();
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

document.addEventListener("click", ({ target }) => {
  if (target.matches(".copy")) copy(target);
  // No event tells of a click on the link to where one already is.
  if (target.closest("a")?.hash === location.hash) follow();
});
addEventListener("hashchange", follow);
showPanel(document.querySelector(".panel"));
follow();
