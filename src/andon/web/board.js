// Keeps a page current, and says so plainly when it cannot.
"use strict";

const PATIENCE = 5000;
const main = document.getElementById("main");
const lost = document.getElementById("lost");
let heardAt = new Date();
let timer = 0;
let asking = false;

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
      old = fresh.nodeType === Node.ELEMENT_NODE ? old.nextSibling : null;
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
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  patch(old, fresh);
}

function doubt(why) {
  document.body.classList.add("stale");
  document.title = "Not live · Andon";
  document.getElementById("lost-since").textContent = heardAt.toLocaleTimeString();
  document.getElementById("lost-why").textContent = why;
  lost.hidden = false;
}

async function refresh() {
  clearTimeout(timer);
  if (asking || !main.dataset.every) return;
  // A hidden tab asks for nothing, and a sleeping phone could not.
  if (Date.now() - heardAt > main.dataset.every * 1000 + PATIENCE && lost.hidden) doubt("");
  const began = performance.now();
  if (!document.hidden) {
    asking = true;
    try {
      const options = { headers: { "X-Andon-Live": "1" }, signal: AbortSignal.timeout(PATIENCE) };
      const response = await fetch(location.href, options);
      const text = await response.text();
      const page = new DOMParser().parseFromString(response.ok ? text : "", "text/html");
      const fresh = page.getElementById("main");
      if (fresh) {
        // The first page may have been an error, which has no navigation.
        if (page.querySelector("footer") && !document.querySelector("footer")) location.reload();
        update(main, fresh);
        document.title = page.title;
        document.body.classList.remove("stale");
        lost.hidden = true;
        heardAt = new Date();
      } else {
        const ours = response.headers.get("Content-Type")?.startsWith("text/plain");
        doubt(ours ? text : `The server answered ${response.status}.`);
      }
    } catch {
      doubt("The board does not answer.");
    }
    asking = false;
  }
  // A database that is slow to answer is asked less often.
  const rest = Math.min(10 * (performance.now() - began), PATIENCE - 1000);
  timer = setTimeout(refresh, Math.max(main.dataset.every * 1000 || 0, rest));
}

document.addEventListener("visibilitychange", refresh);
addEventListener("pageshow", (event) => event.persisted && refresh());
timer = setTimeout(refresh, main.dataset.every * 1000);
