// Every page works without this. It keeps a live page fresh, carries a bulk action on, and keeps
// what was typed through a login.
"use strict";

const EVERY_MS = 5000;
const SUBMITTED = "durable-submitted";

function isInUse() {
  const isHeld = document.querySelector("main :is(:focus-visible, :active, :popover-open)");
  return Boolean(isHeld || String(getSelection()));
}

async function fetchMain() {
  try {
    const response = await fetch(location.origin + location.pathname + location.search, {
      signal: AbortSignal.timeout(30000),
    });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    return page.querySelector("main[data-live]");
  } catch {
    return null;
  }
}

function show(fresh) {
  const main = document.querySelector("main");
  const kept = [...main.querySelectorAll("[id]")].map(it => [it.id, it.open, it.scrollLeft, it.scrollTop]);
  main.replaceWith(fresh);
  for (const [id, isOpen, left, top] of kept) {
    const element = document.getElementById(id);
    if (element && isOpen) element.open = true;
    element?.scrollTo(left, top);
  }
}

async function refresh() {
  if (!document.hidden && !isInUse()) {
    const fresh = await fetchMain();
    document.getElementById("stale").hidden = fresh !== null;
    if (fresh && !isInUse()) show(fresh);
  }
  document.getElementById("held").hidden = !isInUse();
  setTimeout(refresh, EVERY_MS);
}

function actionOf(form) {
  const address = new URL(form.action);
  address.searchParams.delete("seen");
  address.searchParams.sort();
  return address.href;
}

function typedInto(form) {
  return [...form.querySelectorAll("textarea, input:not([type=hidden])")];
}

function remember({ target: form }) {
  const typed = typedInto(form).map(it => it.value);
  sessionStorage.setItem(SUBMITTED, JSON.stringify({ action: actionOf(form), typed }));
}

function askAgain() {
  const last = JSON.parse(sessionStorage.getItem(SUBMITTED));
  sessionStorage.removeItem(SUBMITTED);
  const form = [...document.forms].find(it => actionOf(it) === last?.action);
  if (location.hash !== "#again" || !form) return;
  typedInto(form).forEach((it, index) => (it.value = last.typed[index] ?? ""));
  if (form.popover) form.showPopover();
}

if (document.querySelector("main[data-live]")) setTimeout(refresh, EVERY_MS);
document.querySelector("form[data-goes-on]")?.submit();
addEventListener("submit", remember);
askAgain();
