/** Draw the whole page from the current state, at most once for each frame. */

let draw = () => {};
let scheduled = false;

/** @param {() => void} callback */
export function onRedraw(callback) {
  draw = callback;
}

export function redraw() {
  if (scheduled) return;
  scheduled = true;
  requestAnimationFrame(() => {
    scheduled = false;
    draw();
  });
}

/** Draw at once, for a control whose value must not lag behind the keyboard. */
export function redrawNow() {
  draw();
}

/**
 * Remember the last result of a function, so that a large view is built only when it has changed.
 *
 * @template {unknown[]} Args
 * @template Result
 * @param {(...args: Args) => Result} compute
 * @returns {(...args: Args) => Result}
 */
export function memoize(compute) {
  /** @type {{args: Args, result: Result} | undefined} */
  let last;
  return (...args) => {
    if (!last?.args.every((each, index) => each === args[index])) {
      last = { args, result: compute(...args) };
    }
    return last.result;
  };
}

/**
 * Remember a view that holds ages, and build it again every 10 s so that they advance.
 *
 * @template Argument, Result
 * @param {(argument: Argument) => Result} compute
 * @returns {(argument: Argument) => Result}
 */
export function memoizeAged(compute) {
  const remembered = memoize((/** @type {[Argument, number]} */ ...[argument]) =>
    compute(argument),
  );
  return (argument) => remembered(argument, Math.floor(Date.now() / 10_000));
}
