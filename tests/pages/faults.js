// What a reader would stumble on in the page as it is laid out now, as a list of sentences.
() => {
  const faults = [], lines = [], width = document.documentElement.clientWidth;
  if (document.documentElement.scrollWidth > width) faults.push("the page scrolls sideways");
  const luminance = (colour) => {
    const linear = colour.match(/[\d.]+/g).map((each) => ((each / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05;
  };
  const ground = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? ground(element.parentElement) : colour;
  };
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  for (let node; (node = walker.nextNode()); ) {
    const element = node.parentElement, text = node.data.trim().slice(0, 50), range = new Range();
    range.selectNode(node);
    const boxes = [...range.getClientRects()].filter((box) => box.width);
    if (!text || !boxes.length) continue;
    const style = getComputedStyle(element);
    const sizes = [style, getComputedStyle(element, "::before")].map((each) => parseFloat(each.fontSize));
    if (Math.min(...sizes) < 11) faults.push(`too small: ${text}`);
    const contrast = luminance(style.color) / luminance(ground(element));
    if (Math.max(contrast, 1 / contrast) < 4.5) faults.push(`too faint: ${text}`);
    if (element.matches("td.number") && boxes.length > 1) faults.push(`a number is broken: ${text}`);
    if (element.matches("th") && /^\S{1,12}$/.test(text) && boxes.length > 1) faults.push(`a word is broken: ${text}`);
    const frame = element.closest("td, th, figure, body").getBoundingClientRect();
    for (const box of boxes) {
      if (box.left < Math.max(frame.left, 0) - 1 || box.right > Math.min(frame.right, width) + 1) faults.push(`cut off: ${text}`);
      // A line's box is taller than its letters.
      const slack = box.height / 6;
      lines.push({ node, text, left: box.left, right: box.right, top: box.top + slack, bottom: box.bottom - slack });
    }
  }
  for (const chart of document.querySelectorAll("svg, .track")) {
    const { left, right, top, bottom } = chart.getBoundingClientRect();
    if (right - left < 150) faults.push("a chart is squeezed");
    lines.push({ node: chart, text: "a chart", left, right, top, bottom });
  }
  lines.sort((one, other) => one.top - other.top);
  lines.forEach((one, at) => {
    for (let next = at + 1; next < lines.length && lines[next].top < one.bottom; next++) {
      const other = lines[next];
      if (one.node !== other.node && Math.min(one.right, other.right) - Math.max(one.left, other.left) > 1)
        faults.push(`overlap: ${one.text} / ${other.text}`);
    }
  });
  return [...new Set(faults)];
};
