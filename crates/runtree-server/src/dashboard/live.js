// Progressive enhancement for the dashboard: automatic refresh, and a few shortcuts.
// Every page also works without this script.
"use strict";

const REFRESH_INTERVAL_MS = 2000;
// The first refresh comes early, because a run that was just started often ends within this time.
const FIRST_REFRESH_DELAY_MS = 500;
// A change of one of these fields of the trigger form updates the calendar preview.
const CALENDAR_FIELD_NAMES = ["calendar", "date_order", "sheet", "date_column"];

async function fetchDocument(url, options) {
  const response = await fetch(url, options);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

function getLinkTarget(row) {
  return row.querySelector("a")?.getAttribute("href");
}

// Updates oldNode to match newNode (DOM diffing). Only the differences are applied, which preserves
// focus, selection and scroll positions.
function patchNode(oldNode, newNode) {
  if (oldNode.nodeName !== newNode.nodeName) {
    oldNode.replaceWith(newNode);
    return;
  }
  if (oldNode.isEqualNode(newNode)) return;
  // If a hovered or focused row got another link, the next click would open the wrong page.
  const isActiveRow =
    oldNode.nodeName === "TR" && oldNode.querySelector("a:hover, button:hover, :focus-visible");
  if (isActiveRow && getLinkTarget(oldNode) !== getLinkTarget(newNode)) return;
  // Preserve what the user has entered.
  if (oldNode.nodeName === "INPUT" && oldNode.name === newNode.name) return;
  if (oldNode.nodeType !== Node.ELEMENT_NODE) {
    oldNode.nodeValue = newNode.nodeValue;
    return;
  }
  patchAttributes(oldNode, newNode);
  patchChildren(oldNode, newNode);
}

function patchAttributes(oldElement, newElement) {
  for (const name of oldElement.getAttributeNames()) {
    if (!newElement.hasAttribute(name)) oldElement.removeAttribute(name);
  }
  for (const { name, value } of newElement.attributes) oldElement.setAttribute(name, value);
}

function patchChildren(oldElement, newElement) {
  const oldChildren = [...oldElement.childNodes];
  const newChildren = [...newElement.childNodes];
  for (const extraChild of oldChildren.slice(newChildren.length)) extraChild.remove();
  for (const [index, newChild] of newChildren.entries()) {
    if (index < oldChildren.length) {
      patchNode(oldChildren[index], newChild);
    } else {
      oldElement.append(newChild);
    }
  }
}

// Refreshes each element whose id starts with "live", and schedules the next refresh. Polling stops
// when #live is absent or has the attribute data-no-refresh.
async function refreshLiveRegions() {
  if (!document.querySelector("#live:not([data-no-refresh])")) return;
  if (!document.hidden) {
    const newDocument = await fetchDocument(location.href).catch(() => null);
    const newRegions = newDocument ? newDocument.querySelectorAll("[id^=live]") : [];
    for (const newRegion of newRegions) patchNode(document.getElementById(newRegion.id), newRegion);
    document.getElementById("stale-notice").hidden = newRegions.length > 0;
  }
  setTimeout(refreshLiveRegions, REFRESH_INTERVAL_MS);
}

// Continues a search that has found nothing yet.
function followContinuationLink() {
  const link = document.querySelector("a[data-auto-follow]");
  if (link) location.replace(link.href);
}

// Without this, a double click would start two runs.
function preventDuplicateSubmits() {
  document.addEventListener("submit", (event) => {
    const form = event.target;
    if (form.method !== "post") return;
    if (form.dataset.submitted) event.preventDefault();
    form.dataset.submitted = "true";
  });
  // A page that is restored from the back/forward cache must accept a submit again.
  addEventListener("pageshow", () => {
    for (const form of document.forms) delete form.dataset.submitted;
  });
}

// Updates the preview without a navigation, so the file stays selected for another attempt.
function enableCalendarPreview() {
  const form = document.getElementById("trigger-form");
  if (!form) return;
  const previewButton = document.getElementById("preview-button");
  previewButton.hidden = true;
  form.addEventListener("change", async (event) => {
    const hasFile = form.elements.calendar.files.length > 0;
    if (!hasFile || !CALENDAR_FIELD_NAMES.includes(event.target.name)) return;
    const body = new FormData(form);
    body.set("preview", "yes");
    const newDocument = await fetchDocument(form.action, { method: "POST", body });
    const newPreview = newDocument.getElementById("preview");
    if (!newPreview) {
      // The response is another page, such as an error. A normal submit displays it.
      form.requestSubmit(previewButton);
      return;
    }
    document.getElementById("preview").replaceChildren(...newPreview.childNodes);
    form.querySelector("details").open ||= newDocument.querySelector("details").open;
  });
}

// A navigation from another site omits the SameSite=Strict session cookie, and so ends on the
// sign-in page. A same-origin request includes the cookie, and shows whether a session exists.
async function skipSignInIfAuthenticated() {
  const form = document.getElementById("sign-in-form");
  if (!form) return;
  const returnUrl = form.elements.next.value;
  const response = await fetch(returnUrl, { redirect: "manual" });
  if (response.ok) location.replace(returnUrl);
}

setTimeout(refreshLiveRegions, FIRST_REFRESH_DELAY_MS);
followContinuationLink();
preventDuplicateSubmits();
enableCalendarPreview();
skipSignInIfAuthenticated();
