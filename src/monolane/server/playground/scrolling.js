// The page follows a growing answer, until the reader scrolls up.

import { byId } from "./dom.js";

const FOLLOW_PX = 40; // a reader this near the end is following the answer

const scroller = byId("scroller");
let following = true;
let lastTop = 0;

export function follow() {
  if (following) scroller.scrollTop = scroller.scrollHeight;
}

export function followAgain() {
  following = true;
}

// The answer grows between our own scrolling and its event, so only a move upwards says that the reader has left.
scroller.addEventListener("scroll", () => {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_PX;
  following = atEnd || (following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
});
// At full speed the page scrolls down faster than a hand scrolls up, so the gesture itself counts too.
scroller.addEventListener("wheel", (event) => (following &&= event.deltaY >= 0), { passive: true });
scroller.addEventListener("touchmove", () => (following = false), { passive: true });
