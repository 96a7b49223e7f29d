// Keeps a page current, and says so plainly when it cannot.
"use strict";

const TIMEOUT_MS = 5000;
const main = document.getElementById("main");
const lost = document.getElementById("lost");
let refreshedAt = new Date();
let timer = 0;
let fetching = false;

// A click must never answer a request other than the one that it was aimed at. So a request keeps
// its place when it is answered or withdrawn, one that comes while another is shown must first be
// acknowledged, and buttons that have only just appeared or moved wait a moment.
const SETTLE_MS = 700;
const requestsIn = (root) => [...root.querySelectorAll(".request")];
const seen = new Set();
const places = new WeakMap();

function prepareRequests(fresh) {
  const first = !seen.size;
  const wanted = new Map(requestsIn(fresh).map((request) => [request.dataset.key, request]));
  for (const [key, request] of wanted) {
    if (first) seen.add(key);
    else if (!seen.has(key)) request.classList.add("new");
  }
  const list = fresh.querySelector('[data-key="requests"]');
  let previous = null;
  for (const shown of list ? requestsIn(main) : []) {
    let request = wanted.get(shown.dataset.key);
    if (!request && !seen.has(shown.dataset.key)) continue;
    shown.style.minHeight = `${shown.getBoundingClientRect().height}px`;
    if (!request) {
      request = shown.cloneNode(true);
      request.classList.add("gone");
      if (previous) previous.after(request);
      else list.prepend(request);
    }
    previous = request;
  }
}

function settleButtons() {
  for (const form of main.querySelectorAll(".request form")) {
    const place = form.offsetParent && Math.round(form.getBoundingClientRect().top + scrollY);
    const last = places.get(form);
    if (last?.place === place) continue;
    const buttons = form.querySelectorAll("button[name]");
    const enable = (on) => buttons.forEach((button) => (button.disabled = !on));
    clearTimeout(last?.timer);
    enable(false);
    places.set(form, { place, timer: setTimeout(enable, SETTLE_MS, true) });
  }
}

main.addEventListener("click", ({ target }) => {
  const request = target.matches(".if-new button") && target.closest(".request");
  if (!request) return;
  seen.add(request.dataset.key);
  request.classList.remove("new");
  settleButtons();
});

// Patches in place, so that focus, selections, typed text and open sections survive. A node with
// a key stays the same node: an answer typed for one approval cannot end up under another.
function patch(parent, model) {
  const keyOf = (node) => node.dataset?.key;
  const wanted = [...model.childNodes];
  const keys = new Set(wanted.map(keyOf));
  for (const node of [...parent.childNodes]) if (keyOf(node) && !keys.has(keyOf(node))) node.remove();
  let next = parent.firstChild;
  for (const fresh of wanted) {
    let old = next;
    while (old && (old.nodeName !== fresh.nodeName || keyOf(old) !== keyOf(fresh))) {
      const passes = fresh.nodeType === Node.ELEMENT_NODE && (keyOf(fresh) || !keyOf(old));
      old = passes ? old.nextSibling : null;
    }
    if (!old) {
      parent.insertBefore(fresh, next);
      continue;
    }
    while (next !== old) {
      next = next.nextSibling;
      next.previousSibling.remove();
    }
    next = old.nextSibling;
    if (!old.isEqualNode(fresh)) update(old, fresh);
  }
  while (next) {
    const rest = next.nextSibling;
    next.remove();
    next = rest;
  }
}

function update(old, fresh) {
  // A form's key must not change between the two clicks of a double click.
  if (old.dataset?.once !== undefined) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (["open", "disabled", "style"].includes(name) || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  patch(old, fresh);
}

function showStale(why) {
  document.body.classList.add("stale");
  document.title = "Not live · Andon";
  document.getElementById("lost-since").textContent = refreshedAt.toLocaleTimeString();
  document.getElementById("lost-why").textContent = why;
  lost.hidden = false;
}

async function refresh() {
  clearTimeout(timer);
  if (fetching || !main.dataset.every) return;
  // A hidden tab does not fetch, and a sleeping phone cannot, so the page may have grown old.
  if (Date.now() - refreshedAt > main.dataset.every * 1000 + TIMEOUT_MS && lost.hidden) showStale("");
  const began = performance.now();
  if (!document.hidden) {
    fetching = true;
    try {
      const options = { headers: { "X-Andon-Live": "1" }, signal: AbortSignal.timeout(TIMEOUT_MS) };
      const response = await fetch(location.href, options);
      const text = await response.text();
      const page = new DOMParser().parseFromString(response.ok ? text : "", "text/html");
      const fresh = page.getElementById("main");
      if (fresh) {
        // The first page may have been an error, which has no navigation.
        if (page.querySelector("footer") && !document.querySelector("footer")) location.reload();
        prepareRequests(fresh);
        update(main, fresh);
        settleButtons();
        document.title = page.title;
        document.body.classList.remove("stale");
        lost.hidden = true;
        refreshedAt = new Date();
      } else {
        const ours = response.headers.get("Content-Type")?.startsWith("text/plain");
        showStale(ours ? text : `The server answered ${response.status}.`);
      }
    } catch {
      showStale("The board does not answer.");
    }
    fetching = false;
  }
  // A database that is slow to answer is asked less often.
  const rest = Math.min(10 * (performance.now() - began), TIMEOUT_MS - 1000);
  timer = setTimeout(refresh, Math.max(main.dataset.every * 1000 || 0, rest));
}

requestsIn(main).forEach((request) => seen.add(request.dataset.key));
settleButtons();
document.addEventListener("visibilitychange", refresh);
addEventListener("pageshow", (event) => event.persisted && refresh());
timer = setTimeout(refresh, main.dataset.every * 1000);
