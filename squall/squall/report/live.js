// Polls the live page and replaces its body, which preserves the scroll position and the open <details> elements.
const POLL_INTERVAL_MS = 1000;

function scheduleRefresh() {
  if (document.querySelector("h1 .running, h1 .waiting")) setTimeout(refreshPage, POLL_INTERVAL_MS);
}

async function refreshPage() {
  try {
    const response = await fetch(".");
    const newBody = new DOMParser().parseFromString(await response.text(), "text/html").body;
    if (!response.ok) throw new Error(response.statusText);
    for (const details of document.querySelectorAll("details[id]")) {
      newBody.querySelector(`#${details.id}`)?.toggleAttribute("open", details.open);
    }
    // Decode the images before the swap, so that the page does not flicker.
    document.adoptNode(newBody);
    await Promise.allSettled([...newBody.querySelectorAll("img")].map((image) => image.decode()));
    document.body.replaceChildren(...newBody.childNodes);
  } catch {
    Object.assign(document.querySelector("h1 .status"), { className: "status ended", textContent: "not connected" });
  }
  scheduleRefresh();
}

scheduleRefresh();
