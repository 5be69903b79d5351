"use strict";
// The page is readable without this script, which adds filtering, sorting and SVG download.
// The filter's text is the only selection state: selecting a name writes it into the filter.

const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const collator = new Intl.Collator("en", { numeric: true });
const parseNumber = (text) => parseFloat(text.replaceAll("−", "-").replaceAll(",", ""));

/** Make the headers of `table` sort `rows`, an array of arrays of cell texts, then call `render`. */
function enableSorting(table, rows, render) {
  const headers = queryAll("th", table);
  for (const header of headers) {
    const button = document.createElement("button");
    button.append(...header.childNodes);
    header.append(button);
    header.addEventListener("click", () => {
      const sign = header.ariaSort === "ascending" ? -1 : 1;
      headers.forEach((other) => other.removeAttribute("aria-sort"));
      header.ariaSort = sign > 0 ? "ascending" : "descending";
      const compareText = (a, b) => sign * collator.compare(a, b);
      const compareNumbers = (a, b) => {
        const [x, y] = [parseNumber(a), parseNumber(b)];
        return isNaN(x) || isNaN(y) ? isNaN(x) - isNaN(y) : sign * (x - y); // Empty cells sort last.
      };
      const compare = header.classList.contains("number") ? compareNumbers : compareText;
      rows.sort((a, b) => compare(a[header.cellIndex], b[header.cellIndex]));
      render();
    });
  }
}

/** Replace the body of `table`. The first `buttonCount` cells of a row become name buttons. */
function renderRows(table, rows, buttonCount = 0) {
  const headers = queryAll("th", table);
  const createRow = (texts) => {
    const row = document.createElement("tr");
    texts.forEach((text, index) => {
      let element = row.insertCell();
      element.className = headers[index].className;
      if (index < buttonCount) {
        element = element.appendChild(document.createElement("button"));
        element.dataset.name = text;
      }
      element.textContent = text;
    });
    return row;
  };
  table.tBodies[0].replaceChildren(...rows.map(createRow));
}

/**
 * Split `query` into terms, each a Set of the names and statuses that it matches.
 * A term that equals a name or a status matches only that; any other matches names as a substring.
 */
function parseQuery(query, names, statuses) {
  const findEqual = (term, candidates) => {
    const identical = candidates.filter((text) => text.trim() === term);
    const lowerCase = term.toLowerCase();
    return identical.length ? identical : candidates.filter((text) => text.toLowerCase() === lowerCase);
  };
  const candidates = [...names, ...statuses];
  query = query.trim();
  if (!query) return [];
  const words = [...query.matchAll(/"([^"]+)"|\S+/g)].map((match) => match[1] ?? match[0]);
  return (findEqual(query, candidates).length ? [query] : words).map((term) => {
    const equal = findEqual(term, candidates);
    const containsTerm = (name) => name.toLowerCase().includes(term.toLowerCase());
    return new Set(equal.length ? equal : names.filter(containsTerm));
  });
}

function initializeLinks(dataElement) {
  const rows = JSON.parse(dataElement.textContent); // [source, target, ...]
  const maxRows = Number(dataElement.dataset.maxRows);
  const slider = document.getElementById("threshold");
  const filter = document.getElementById("filter");
  const table = document.querySelector("#links table");
  const [defaultViewport, lowThresholdViewport] = queryAll("#network .viewport");
  const nodes = queryAll("#network [data-name]");

  const probabilityColumn = queryAll("th", table).findIndex((header) => header.textContent === "link probability");
  const textColumns = queryAll("th:not(.number)", table).map((header) => header.cellIndex);
  const getTexts = (row) => textColumns.map((column) => row[column]);
  const listUnique = (texts) => [...new Set(texts)].filter(Boolean);
  const names = listUnique([...rows.flatMap((row) => row.slice(0, 2)), ...nodes.map((node) => node.dataset.name)]);
  const statuses = listUnique(rows.flatMap((row) => getTexts(row).slice(2)));
  const reachesThreshold = (probability) => Number(probability) >= slider.valueAsNumber - 1e-9;
  const getViewport = () => (defaultViewport?.hidden ? lowThresholdViewport : defaultViewport);
  const formatCount = (count) => `${count.toLocaleString("en")} link${count === 1 ? "" : "s"}`;

  function renderTable(matches, belowThresholdCount) {
    renderRows(table, matches.slice(0, maxRows), 2);
    table.parentElement.scrollTop = 0;
    document.getElementById("match-count").textContent = formatCount(matches.length);
    const sentences = [];
    if (!matches.length) sentences.push("No link matches.");
    if (matches.length > maxRows) {
      sentences.push(`The first ${maxRows} of ${formatCount(matches.length)}; filtering and sorting use all.`);
    }
    if (belowThresholdCount) sentences.push(`${formatCount(belowThresholdCount)} below the threshold.`);
    document.getElementById("link-status").textContent = sentences.join(" ");
  }

  // The state is set in SVG attributes, not by CSS classes, so that a saved file keeps it.
  function renderNetwork(matches, terms) {
    if (lowThresholdViewport) {
      lowThresholdViewport.hidden = slider.valueAsNumber >= Number(slider.defaultValue);
      defaultViewport.hidden = !lowThresholdViewport.hidden;
    }
    const pairs = new Set(matches.map(([source, target]) => `${source}\n${target}`));
    const endpoints = new Set(matches.flatMap((row) => row.slice(0, 2)));
    for (const link of queryAll("[data-source]", getViewport())) {
      const { source, target, probability } = link.dataset;
      link.setAttribute("display", reachesThreshold(probability) ? "inline" : "none");
      link.setAttribute("opacity", pairs.has(`${source}\n${target}`) ? 1 : 0.1);
    }
    for (const node of nodes) {
      const isSelected = terms.some((term) => term.has(node.dataset.name));
      node.setAttribute("opacity", !terms.length || isSelected || endpoints.has(node.dataset.name) ? 1 : 0.3);
      node.setAttribute("font-weight", isSelected ? "bold" : "normal");
      node.setAttribute("aria-pressed", isSelected);
    }
  }

  function render() {
    const terms = parseQuery(filter.value, names, statuses);
    const filtered = rows.filter((row) => terms.every((term) => getTexts(row).some((text) => term.has(text))));
    const matches = filtered.filter((row) => reachesThreshold(row[probabilityColumn]));
    document.getElementById("threshold-value").value = slider.valueAsNumber.toFixed(2);
    renderTable(matches, filtered.length - matches.length);
    if (defaultViewport) renderNetwork(matches, terms);
  }

  /** Centre the selected node in its viewport. Scroll the page only if no match is on screen. */
  function scrollToMatch() {
    const node = getViewport()?.querySelector('[aria-pressed="true"]');
    if (node) {
      const [inner, outer] = [node, getViewport()].map((element) => element.getBoundingClientRect());
      const left = inner.x + inner.width / 2 - (outer.x + outer.width / 2);
      getViewport().scrollBy(left, inner.y + inner.height / 2 - (outer.y + outer.height / 2));
    }
    const controlsBottom = filter.parentElement.getBoundingClientRect().bottom;
    const isOnScreen = (element) => {
      const { top, bottom } = element.getBoundingClientRect();
      return top >= controlsBottom && bottom <= window.innerHeight;
    };
    const targets = [node, table.tBodies[0].rows[0]].filter(Boolean);
    if (filter.value && !targets.some(isOnScreen)) targets[0]?.scrollIntoView({ block: "center" });
  }

  function toggleSelection({ target }) {
    const name = target.closest("[data-name]")?.dataset.name;
    if (name === undefined) return;
    filter.value = filter.value === name ? "" : name;
    render();
    // Rendering replaced a table button, so the focus moves to its successor.
    if (!target.isConnected) {
      const successor = queryAll("[data-name]", table).find((button) => button.dataset.name === name);
      (successor ?? filter).focus({ preventScroll: true });
    }
    scrollToMatch();
  }

  for (const node of nodes) {
    node.setAttribute("tabindex", 0);
    node.setAttribute("role", "button");
  }
  const container = dataElement.parentElement;
  container.addEventListener("click", toggleSelection);
  container.addEventListener("keydown", (event) => {
    if (event.key === "Escape") {
      filter.value = "";
      render();
      if (!event.target.isConnected) filter.focus({ preventScroll: true });
    } else if (nodes.includes(event.target) && ["Enter", " "].includes(event.key)) {
      event.preventDefault();
      toggleSelection(event);
    }
  });
  slider.addEventListener("input", render);
  filter.addEventListener("input", () => {
    render();
    scrollToMatch();
  });
  enableSorting(table, rows, render);
  render();
}

function downloadSvg(figure) {
  const text = new XMLSerializer().serializeToString(figure.querySelector(".viewport:not([hidden]) svg"));
  const anchor = document.createElement("a");
  anchor.href = URL.createObjectURL(new Blob([text], { type: "image/svg+xml" }));
  anchor.download = `${figure.id}.svg`;
  anchor.click();
}

for (const table of queryAll(".card:not(#links) .sortable")) {
  const rows = [...table.tBodies[0].rows].map((row) => [...row.cells].map((cell) => cell.textContent));
  enableSorting(table, rows, () => renderRows(table, rows));
}

for (const figure of queryAll("figure")) {
  figure.querySelector(".download").addEventListener("click", () => downloadSvg(figure));
  figure.querySelector(".enlarge").addEventListener("click", ({ target }) => {
    target.setAttribute("aria-pressed", figure.classList.toggle("enlarged"));
  });
}

queryAll("#link-rows").forEach(initializeLinks);
document.body.classList.add("has-script");
