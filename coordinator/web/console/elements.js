// Makes and updates elements. Strings only ever become text nodes.

export const count = (number) => number.toLocaleString("en");

export function make(tag, properties, ...children) {
  const { style, ...others } = properties;
  const element = Object.assign(document.createElement(tag), others);
  for (const [name, value] of Object.entries(style ?? {})) element.style.setProperty(name, value);
  element.append(...children);
  return element;
}

export const button = (label, onclick, className = "") =>
  make("button", { type: "button", className: `small ${className}`, onclick }, label);

// Like replaceChildren, but keeps the nodes that are the same, and so any selection in them.
export function update(parent, children) {
  const old = [...parent.childNodes];
  children.forEach((child, at) => {
    if (!old[at]) parent.append(child);
    else if (old[at].cloneNode().isEqualNode(child.cloneNode())) update(old[at], [...child.childNodes]);
    else old[at].replaceWith(child);
  });
  for (const extra of old.slice(children.length)) extra.remove();
}
