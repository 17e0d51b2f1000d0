/**
 * Describe elements with `h`, and bring the document in line with a description with `patch`.
 *
 * Strings only ever become text nodes or attribute values. Elements are updated in place, so that
 * focus, scroll positions and open <details> outlast a live update.
 */

/** @typedef {Record<string, unknown>} Props */
/** @typedef {{tag: string, props: Props, children: Child[]}} View */
/** @typedef {View | string | number | false | null | undefined | Children} Child */
/** @typedef {Child[]} Children */
/** @typedef {{node: Node, view: View | string, children: Map<string, Mounted>}} Mounted */

const SVG = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "path"]);

/** @type {WeakMap<Element, Map<string, Mounted>>} */
const roots = new WeakMap();

/**
 * Describe an element, such as `h("a.button", {href}, "Open")`.
 *
 * Props are attributes, except for `key`, which identifies an item of a list; `onclick` and the
 * like; `vars`, which are CSS custom properties; `value`; and `mounted`, which is called with the
 * element once it is in the document.
 *
 * @param {string} selector
 * @param {Props | null} [props]
 * @param {Child[]} children
 * @returns {View}
 */
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  if (props?.class) classes.push(String(props.class));
  return { tag, props: { ...props, class: classes.join(" ") || null }, children };
}

/**
 * @param {Element} root
 * @param {Child} content
 */
export function patch(root, content) {
  const focused = document.activeElement;
  roots.set(root, patchChildren(root, roots.get(root) ?? new Map(), [content]));
  // An element that is moved loses the focus.
  const lost = document.activeElement === document.body;
  if (lost && focused instanceof HTMLElement) focused.focus({ preventScroll: true });
}

/**
 * Key each child by its position, or by its own key. An absent child keeps its position, so that
 * a banner that appears does not replace what follows it.
 *
 * @param {Child[]} children
 * @param {string} prefix
 * @param {Map<string, View | string>} found
 */
function flatten(children, prefix = "", found = new Map()) {
  children.forEach((child, index) => {
    if (Array.isArray(child)) {
      flatten(child, `${prefix}${index}.`, found);
    } else if (child && typeof child === "object") {
      const key = `${prefix}${child.tag}:${child.props.key ?? index}`;
      found.set(found.has(key) ? `${key}:${index}` : key, child);
    } else if (child || child === 0) {
      found.set(`${prefix}${index}`, String(child));
    }
  });
  return found;
}

/**
 * @param {Node} parent
 * @param {Map<string, Mounted>} before
 * @param {Child[]} children
 */
function patchChildren(parent, before, children) {
  const wanted = flatten(children);
  for (const [key, { node }] of before) {
    if (!wanted.has(key)) parent.removeChild(node);
  }
  /** @type {Map<string, Mounted>} */
  const after = new Map();
  let next = parent.firstChild;
  for (const [key, view] of wanted) {
    const mounted = before.get(key) ?? create(view);
    if (mounted.view !== view) update(mounted, view);
    if (mounted.node === next) next = next.nextSibling;
    else parent.insertBefore(mounted.node, next);
    after.set(key, mounted);
  }
  return after;
}

/**
 * @param {View | string} view
 * @returns {Mounted}
 */
function create(view) {
  if (typeof view === "string") {
    return { node: document.createTextNode(view), view, children: new Map() };
  }
  const { tag, props } = view;
  const node = SVG_TAGS.has(tag) ? document.createElementNS(SVG, tag) : document.createElement(tag);
  const { mounted } = props;
  if (typeof mounted === "function") queueMicrotask(() => mounted(node));
  return { node, view: "", children: new Map() };
}

/**
 * @param {Mounted} mounted
 * @param {View | string} view
 */
function update(mounted, view) {
  if (typeof view === "string") {
    mounted.node.nodeValue = view;
  } else {
    const element = /** @type {HTMLElement} */ (mounted.node);
    const before = typeof mounted.view === "string" ? {} : mounted.view.props;
    // The children come first, because a <select> takes only a value that it has.
    mounted.children = patchChildren(element, mounted.children, view.children);
    for (const name in before) {
      if (!(name in view.props)) setProp(element, name, null);
    }
    for (const name in view.props) {
      const value = view.props[name];
      if (value !== before[name] || name === "value") setProp(element, name, value);
    }
  }
  mounted.view = view;
}

/**
 * @param {HTMLElement} element
 * @param {string} name
 * @param {unknown} value
 */
function setProp(element, name, value) {
  if (name === "key" || name === "mounted") return;
  if (name === "vars") {
    for (const [key, each] of Object.entries(value ?? {})) {
      element.style.setProperty(`--${key}`, String(each));
    }
  } else if (name.startsWith("on") || (name === "value" && element.localName !== "option")) {
    if (Reflect.get(element, name) !== value) Reflect.set(element, name, value);
  } else if (value === null || value === undefined) {
    element.removeAttribute(name);
  } else if (typeof value === "boolean" && !name.startsWith("aria-")) {
    element.toggleAttribute(name, value);
  } else {
    element.setAttribute(name, String(value));
  }
}
