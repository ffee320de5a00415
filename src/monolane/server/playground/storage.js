// What outlasts a reload. Each tab has its own, so two chats side by side do not overwrite each other.

const PREFIX = `monolane:${new URL(".", location).pathname}:`; // one origin may serve several models under prefixes

export function recall(name, fallback) {
  try {
    return JSON.parse(sessionStorage.getItem(PREFIX + name)) ?? fallback;
  } catch {
    return fallback;
  }
}

/** Whether it worked: the browser's store may be full, or turned off. */
export function keep(name, value) {
  try {
    sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}
