// Keeps the page current: fetches it again, and changes only what differs, so that focus and scrolling stay put.

const INTERVAL_MS = 2000;
// A page that reads a long history is costly, so it waits this many times as long as it took, up to a limit.
const REST = 10;
const LONGEST_MS = 30000;

function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.isEqualNode(fresh)) return;
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
  const [before, after] = [[...old.childNodes], [...fresh.childNodes]];
  after.forEach((child, index) => (index < before.length ? patch(before[index], child) : old.append(child)));
  before.slice(after.length).forEach((child) => child.remove());
}

async function refresh() {
  const light = document.getElementById("live");
  const began = performance.now();
  let state = "Live";
  try {
    if (!document.hidden) {
      const response = await fetch(location.href);
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      patch(document.querySelector("main"), page.querySelector("main"));
    }
  } catch {
    state = "Not connected";
  }
  if (light.textContent !== state) light.textContent = state;
  light.classList.toggle("lost", state !== "Live");
  setTimeout(refresh, Math.min(Math.max(INTERVAL_MS, REST * (performance.now() - began)), LONGEST_MS));
}

setTimeout(refresh, INTERVAL_MS);
