/** Move through the grid's links with the arrow keys, Home and End. */

/** @param {KeyboardEvent} event */
export function moveFocus(event) {
  const cell = event.target instanceof Element ? event.target.closest('[role="row"] > *') : null;
  const row = cell?.parentElement;
  if (!cell || !row?.parentElement || event.altKey || event.metaKey) return;
  const across = [...row.children];
  const x = across.indexOf(cell);
  const down = [...row.parentElement.children].map((each) => each.children[x]);
  const y = down.indexOf(cell);
  const ahead = new Map([
    ["ArrowRight", across.slice(x + 1)],
    ["ArrowLeft", across.slice(0, x).reverse()],
    ["ArrowDown", down.slice(y + 1)],
    ["ArrowUp", down.slice(0, y).reverse()],
    ["Home", across],
    ["End", across.toReversed()],
  ]).get(event.key);
  if (!ahead) return;
  event.preventDefault();
  const link = ahead.find((each) => each.querySelector("a"))?.querySelector("a");
  link?.focus({ preventScroll: true });
  link?.scrollIntoView({ block: "nearest", inline: "nearest" });
}
