// Calls the gateway with the key, and asks for one where it is refused.

import { byId } from "./dom.js";

const KEY = "baton-key";
const NOTICE_MS = 8000;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// Paths are relative, so that the page works under a proxy's prefix.
export async function call(method, path, { body, signal, key = sessionStorage[KEY] } = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${asBytes(key)}`;
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  throw new Refusal(response.status, answer?.error?.message ?? `HTTP ${response.status}.`);
}

// An operator's call. A key that is typed for it replaces the page's only if it is accepted.
export async function operate(method, path, body, describe) {
  for (let key; ; ) {
    try {
      const response = await call(method, path, { body, key });
      if (key) sessionStorage[KEY] = key;
      return notify("good", describe(await response.json()));
    } catch (error) {
      key = error.status === 401 && (await askForKey(error.message));
      if (!key) return notify("bad", error.message);
    }
  }
}

// False if no key was given.
export async function changeKey(reason) {
  const key = await askForKey(reason);
  if (key !== null) sessionStorage[KEY] = key;
  return Boolean(key);
}

function askForKey(reason) {
  const dialog = byId("key-dialog");
  const input = byId("key");
  byId("key-reason").textContent = reason;
  if (!dialog.open) {
    dialog.returnValue = input.value = "";
    dialog.showModal();
  }
  return new Promise((resolve) => {
    const answer = () => resolve(dialog.returnValue === "use" ? input.value.trim() : null);
    dialog.addEventListener("close", answer, { once: true });
  });
}

// A header carries bytes, and the gateway reads them as UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

let noticeTimer;

function notify(className, textContent) {
  const notice = Object.assign(byId("notice"), { className, textContent, hidden: false });
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (notice.hidden = true), NOTICE_MS);
}
