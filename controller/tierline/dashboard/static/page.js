// The narrow screen's menu, tidy filter URLs, and live pages. Every page works without it.
const LIVE_EVERY_MS = 3000;

for (const button of document.querySelectorAll(".menu-button")) {
  button.addEventListener("click", () => (button.ariaExpanded = button.ariaExpanded === "false"));
}

for (const form of document.querySelectorAll("form[method=get]")) {
  form.addEventListener("formdata", ({ formData }) => {
    for (const [name, value] of [...formData]) if (value === "") formData.delete(name);
  });
}

const liveButton = document.querySelector("#live");
const blocks = document.querySelector("#blocks");
let hasTyped = false;
let lastHtml = blocks?.innerHTML;

// Replacing the page would take away what the user is in the middle of.
function isInUse() {
  const hasFocus = blocks.contains(document.activeElement);
  return hasTyped || hasFocus || !getSelection().isCollapsed;
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(20000) });
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.querySelector("#blocks");
  if (fresh.innerHTML === lastHtml || isInUse()) return;
  if (fresh.querySelector(".chart") && !window.Plotly) return location.reload();
  lastHtml = fresh.innerHTML;
  const opened = [...blocks.querySelectorAll("details")].map((details) => details.open);
  const scrolled = [...blocks.querySelectorAll(".scroll")].map((region) => region.scrollLeft);
  blocks.querySelectorAll(".chart").forEach((chart) => Plotly.purge(chart));
  blocks.replaceChildren(...fresh.childNodes);
  blocks.querySelectorAll("details").forEach((details, i) => (details.open ||= opened[i]));
  blocks.querySelectorAll(".scroll").forEach((region, i) => (region.scrollLeft = scrolled[i]));
  document.dispatchEvent(new Event("blocks-replaced"));
}

async function stayLive() {
  if (liveButton.ariaPressed === "true" && !document.hidden && !isInUse()) {
    const isLost = await refresh().then(() => false, () => true);
    liveButton.classList.toggle("lost", isLost);
    liveButton.textContent = isLost ? "Not updating" : "Live";
  }
  setTimeout(stayLive, LIVE_EVERY_MS);
}

if (liveButton) {
  blocks.addEventListener("input", () => (hasTyped = true));
  liveButton.addEventListener("click", () => {
    liveButton.ariaPressed = liveButton.ariaPressed === "false";
  });
  setTimeout(stayLive, LIVE_EVERY_MS);
}
