// Every page works without this. It keeps a live page fresh, and carries a bulk action on.
"use strict";

const EVERY_MS = 5000;

async function refresh() {
  const main = document.querySelector("main");
  const isInUse = () => main.querySelector(":focus-visible, :active") || String(getSelection());
  if (!document.hidden && !isInUse()) {
    let fresh = null;
    try {
      const response = await fetch(location.origin + location.pathname + location.search, {
        signal: AbortSignal.timeout(30000),
      });
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      fresh = page.querySelector("main[data-live]");
    } catch {
      // The notice below says so.
    }
    document.getElementById("stale").hidden = fresh !== null;
    if (fresh && !isInUse()) main.replaceWith(fresh);
  }
  setTimeout(refresh, EVERY_MS);
}

if (document.querySelector("main[data-live]")) setTimeout(refresh, EVERY_MS);
document.querySelector("form[data-goes-on]")?.submit();
