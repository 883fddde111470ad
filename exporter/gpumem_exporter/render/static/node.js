// Refreshes the node page in place, says when it is stale, and copies commands.
// The exporter renders everything; this only brings the page in step with a newer copy of itself.

const REFRESH_MS = 5000;
const TIMEOUT_MS = 10000;
const STALE_MS = REFRESH_MS + TIMEOUT_MS;
const COPIED_MS = 5000;
const FETCH_ERRORS = {
  TimeoutError: "does not answer",
  AbortError: "does not answer",
  TypeError: "can't be reached",
};

const main = document.querySelector("main");
const pauseButton = document.getElementById("pause");
const title = document.title;
// Not location.href: fetch refuses an address that has a password in it.
const address = location.origin + location.pathname + location.search;

let answeredAt = Date.now();
let problem = "";
let showsLastReading = false;
let isPaused = false;
let isFetching = false;
let holdsSelectedText = false;

async function refresh() {
  if (isPaused || isFetching || document.hidden) return;
  isFetching = true;
  try {
    const fresh = await fetchPage();
    // An upgraded exporter has another style or script, which only a reload can bring.
    if (policy(fresh) !== policy(document)) location.reload();
    holdsSelectedText = false;
    if (!isPaused) show(fresh);
    problem = "";
  } catch (error) {
    problem = `the exporter ${FETCH_ERRORS[error.name] ?? error.message}`;
  }
  isFetching = false;
  showStatus();
}

// While the driver can't be read, the last figures stay, and with them the reader's place.
function show(fresh) {
  showsLastReading = Boolean(fresh.getElementById("failure") && main.querySelector(".memory"));
  if (showsLastReading) {
    updateChildren(document.getElementById("notices"), fresh.getElementById("notices"));
  } else {
    updateChildren(main, fresh.querySelector("main"));
    answeredAt = Date.now();
  }
}

async function fetchPage() {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const response = await fetch(address, { cache: "no-store", signal });
  if (response.status === 401) throw new Error("wants a password: reload");
  if (!response.ok) throw new Error(`can't be reached (HTTP ${response.status})`);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  // A proxy may answer with its login form.
  if (!page.querySelector("main > #notices")) throw new Error("is behind another page: reload");
  return page;
}

function policy(page) {
  return page.querySelector("meta[http-equiv=Content-Security-Policy]").content;
}

// Keeps every node that has a counterpart in `fresh`, and with it the reader's focus, selection
// and place. Elements are paired by id, and those without one by order, tag and class.
function updateChildren(parent, fresh) {
  const kind = (node) => `${node.nodeName} ${node.id || node.classList?.[0] || ""}`;
  const spare = [...parent.childNodes];
  const wanted = [...fresh.childNodes].map((freshNode) => {
    const index = spare.findIndex((node) => kind(node) === kind(freshNode));
    return index < 0 ? freshNode : update(spare.splice(index, 1)[0], freshNode);
  });
  spare.forEach((node) => node.remove());

  let next = null;
  for (const node of wanted.reverse()) {
    // To move a node is to take it out, so the others move around one that is in use.
    const stays = node.parentNode === parent && (node.nextSibling === next || isInUse(node));
    if (!stays) parent.insertBefore(node, next);
    next = node;
  }
}

function update(node, fresh) {
  if (node.isEqualNode(fresh)) return node;
  if (node.nodeType === Node.TEXT_NODE) {
    // An old command may end the wrong process, so that is replaced even while it is selected.
    if (isSelected(node) && !node.parentElement.closest(".command")) holdsSelectedText = true;
    else node.data = fresh.data;
  } else if (node.getAttribute("role") !== "status") {
    for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (name === "open" || value === node.getAttribute(name)) continue;
      if (value === null) node.removeAttribute(name);
      else node.setAttribute(name, value);
    }
    updateChildren(node, fresh);
  }
  return node;
}

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

function isInUse(node) {
  return node.contains(document.activeElement) || isSelected(node);
}

// The state in words, and whether the figures are still to be trusted.
function currentState() {
  if (isPaused) return ["Paused", false];
  if (problem) return [`Stale: ${problem}`, false];
  if (showsLastReading) return ["Stale: the driver can't be read", false];
  if (Date.now() - answeredAt > STALE_MS) return ["Stale: waiting for the exporter", false];
  const oldReading = document.getElementById("old-reading");
  if (oldReading) return [oldReading.textContent, false];
  if (document.getElementById("failure")) return ["The driver can't be read", true];
  return [holdsSelectedText ? "Up to date, but for the selected text" : "Up to date", true];
}

function showStatus() {
  const [words, isFresh] = currentState();
  const state = document.getElementById("state");
  // A screen reader speaks each change, so the ticking age is in an element of its own.
  if (state.textContent !== words) state.textContent = words;
  const waited = Date.now() - answeredAt;
  const isOverdue = isPaused || problem || showsLastReading || waited > STALE_MS;
  document.getElementById("age").textContent = isOverdue
    ? `Last updated ${duration(waited)} ago. The commands below may be wrong by now.`
    : "";
  document.body.classList.toggle("stale", !isFresh);
  document.title = isFresh ? title : `${isPaused ? "Paused" : "Stale"}: ${title}`;
}

function duration(milliseconds) {
  const seconds = Math.floor(milliseconds / 1000);
  if (seconds < 120) return `${seconds} s`;
  return seconds < 7200 ? `${Math.floor(seconds / 60)} min` : `${Math.floor(seconds / 3600)} h`;
}

async function copy(advice) {
  const command = advice.querySelector("code");
  const outcome = advice.querySelector("[role=status]");
  let isCopied = true;
  try {
    await navigator.clipboard.writeText(command.textContent);
  } catch {
    // Browsers offer that only over HTTPS and on localhost.
    getSelection().selectAllChildren(command);
    isCopied = document.execCommand("copy");
  }
  const [, isFresh] = currentState();
  if (!isCopied) outcome.textContent = "It is selected: copy it by hand.";
  else outcome.textContent = isFresh ? "Copied." : "Copied, but it may be out of date.";
  setTimeout(() => (outcome.textContent = ""), COPIED_MS);
}

main.addEventListener("click", ({ target }) => {
  if (target.matches(".copy")) copy(target.closest(".advice"));
  const link = target.closest("a[href^='#']");
  const linked = link && document.getElementById(link.hash.slice(1));
  if (linked?.matches("details")) linked.open = true;
});

pauseButton.addEventListener("click", () => {
  isPaused = !isPaused;
  pauseButton.textContent = isPaused ? "Resume" : "Pause";
  showStatus();
  refresh();
});

// A link's target must come to rest below the status line, which wraps on a narrow screen.
new ResizeObserver(([{ target }]) => {
  document.documentElement.style.setProperty("--status-height", `${target.offsetHeight}px`);
}).observe(document.getElementById("status"));

document.addEventListener("visibilitychange", refresh);
setInterval(refresh, REFRESH_MS);
setInterval(showStatus, 1000);
document.body.classList.add("scripted");
pauseButton.hidden = false;
showStatus();
