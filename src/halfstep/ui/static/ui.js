// The server renders every page. This keeps them up to date, and handles uploads.
"use strict";

const one = (selector, root = document) => root.querySelector(selector);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const sleep = seconds => new Promise(wake => setTimeout(wake, 1000 * seconds));

// The cookie has the token now. Out of the address bar, it is not copied along with a link.
const address = new URL(location);
if (address.searchParams.has("token")) {
  address.searchParams.delete("token");
  history.replaceState(null, "", address);
}

// Makes `old` like `fresh` in place, so that focus, ticks and scroll positions stay.
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep") || old.isEqualNode(fresh)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const idOf = node => node.getAttribute?.("id") ?? null;
  const wanted = new Set([...fresh.children].map(idOf));
  const byId = new Map();
  for (const child of [...old.children].filter(idOf)) {
    if (wanted.has(idOf(child))) byId.set(idOf(child), child);
    else child.remove();
  }
  let at = old.firstChild;
  for (const node of [...fresh.childNodes]) {
    const alike = at && !idOf(at) && at.nodeName === node.nodeName ? at : null;
    const match = idOf(node) ? byId.get(idOf(node)) : alike;
    if (match) morph(match, node);
    if (match && idOf(node)) {
      while (at && !idOf(at)) at = removed(at);
    }
    if (match && match === at) at = at.nextSibling;
    else old.insertBefore(match ?? node, at);
  }
  while (at) at = removed(at);
}

function removed(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

async function keepUpToDate() {
  const main = one("main"), offline = one("#offline");
  let cost = 0;
  while (main.dataset.poll) {
    // A page that is slow to make is fetched less often, since training needs the cores.
    const pause = Number(main.dataset.poll);
    await sleep(pause < 1 && offline.hidden ? pause : Math.max(pause, 1, Math.min(15 * cost, 5)));
    if (document.hidden) continue;
    const began = performance.now();
    const response = await fetch(location.href).catch(() => null);
    const text = await response?.text().catch(() => null);
    cost = (performance.now() - began) / 1000;
    offline.hidden = Boolean(text) && response.status !== 401;
    if (!offline.hidden) {
      offline.textContent = text
        ? "The server was restarted. Open the new address that it printed."
        : "The server does not answer. A run that is training goes on without it.";
      continue;
    }
    morph(main, one("main", new DOMParser().parseFromString(text, "text/html")));
    decorate();
  }
}

// What the server's HTML cannot know.
function decorate() {
  const compare = one("#compare");
  if (compare) {
    const ticked = all("[form=compare]:checked").length;
    one("button", compare).disabled = ticked < 2 || ticked > Number(compare.dataset.most);
  }
  for (const image of all(".frame img")) {
    const isBroken = image.complete && image.currentSrc !== "" && !image.naturalWidth;
    image.closest(".frame").classList.toggle("unreadable", isBroken);
  }
}

let previews = 0;
async function previewCommand(form, changed) {
  const {data, model} = form.elements, suited = data.selectedOptions[0].dataset.model;
  if (changed === data && suited && ["detector", "classifier"].includes(model.value)) {
    model.value = suited;
  }
  const turn = ++previews;
  const query = new URLSearchParams(new FormData(form));
  const response = await fetch(`${form.dataset.preview}?${query}`).catch(() => null);
  const html = response?.ok ? await response.text() : '<p class="marked">The server does not answer.</p>';
  if (turn === previews) one("#equal").innerHTML = html;
}

let uploads = 0;
async function predict(file) {
  const section = one("#try"), note = one("#note"), turn = ++uploads;
  if (!section || !file) return;
  const say = (text, failed) => {
    Object.assign(note, {textContent: text, hidden: !text, className: failed ? "card alert" : "card"});
    if (failed) one("#trial").replaceChildren();
    applyThreshold();
  };
  const most = Number(section.dataset.most);
  if (file.size > most) return say(`${file.name} is over ${most / 2 ** 20} MiB. Save it smaller.`, true);
  say(`Looking at ${file.name}…`);
  try {
    const target = `${section.dataset.address}&name=${encodeURIComponent(file.name)}`;
    const response = await fetch(target, {method: "POST", body: file});
    const text = await response.text();
    if (turn !== uploads) return;
    if (!response.ok) return say(response.status === 401 ? "The server was restarted." : text, true);
    one("#trial").innerHTML = text;
    say("");
  } catch {
    say("The server does not answer.", true);
  }
}

function applyThreshold() {
  const control = one("#threshold"), found = one("#found"), least = one("input", control).valueAsNumber;
  control.hidden = !found;
  one("output", control).value = least.toFixed(2);
  for (const mark of all("[data-score]")) mark.hidden = Number(mark.dataset.score) <= least;
  const count = all("tr[data-score]:not([hidden])").length;
  if (found) found.textContent = `${count || "No"} box${count === 1 ? "" : "es"} above ${least.toFixed(2)}`;
}

async function copy(button) {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code);
  if (!navigator.clipboard) return;  // Only loopback and HTTPS have it. The text is selected.
  await navigator.clipboard.writeText(code.textContent);
  button.textContent = "Copied";
  await sleep(1.5);
  button.textContent = "Copy";
}

function zoom(link) {
  const picture = one(".picture", link).cloneNode(true);
  one("img", picture).src = link.href;
  one("#zoom div").replaceChildren(picture);
  one("#zoom").showModal();
}

addEventListener("input", ({target}) => {
  if (target.closest("#new")) previewCommand(target.form, target);
  else if (target.closest("#threshold")) applyThreshold();
  else decorate();
});
addEventListener("change", ({target}) => {
  if (target.type !== "file") return;
  predict(target.files[0]);
  target.value = "";
});
addEventListener("click", event => {
  const {target} = event, link = target.closest("[data-zoom]:not(.unreadable)");
  if (target.matches("[data-copy]")) copy(target);
  if (target.id === "zoom") target.close();
  if (link) {
    event.preventDefault();
    zoom(link);
  }
});
// A double click must not queue a run twice.
addEventListener("submit", event => {
  if (event.target.method !== "post") return;
  if (event.target.isSent) event.preventDefault();
  event.target.isSent = true;
});
addEventListener("pageshow", () => {
  for (const form of all("form")) form.isSent = false;
  decorate();
});
for (const kind of ["dragover", "dragleave", "drop"]) {
  addEventListener(kind, event => {
    if (!one("#try")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", kind === "dragover");
    if (kind === "drop") predict(event.dataTransfer.files[0]);
  });
}
addEventListener("paste", event => predict(event.clipboardData.files[0]));
addEventListener("error", decorate, true);

keepUpToDate();
