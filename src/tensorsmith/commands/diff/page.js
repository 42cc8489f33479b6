const body = document.querySelector("#tensors tbody");
const headers = [...document.querySelectorAll("#tensors th")];
const filter = document.getElementById("filter");
const differing = document.getElementById("differing");
const rows = [...body.rows];
const naturally = new Intl.Collator(undefined, { numeric: true }).compare;

function applyFilter() {
  const wanted = filter.value.trim().toLowerCase();
  for (const row of rows) {
    const matches = [0, 1, row.cells.length - 1].some((n) => row.cells[n].textContent.toLowerCase().includes(wanted));
    row.hidden = !matches || (differing.checked && !row.matches(".different, .shape"));
  }
}

function sortBy(header, column) {
  const isNumeric = rows.some((row) => row.cells[column].dataset.key);
  const before = header.getAttribute("aria-sort");
  const descending = before ? before === "ascending" : isNumeric;
  headers.forEach((other) => other.removeAttribute("aria-sort"));
  header.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const key = (row) => Number(row.cells[column].dataset.key ?? -2); // below every figure, even a cosine
  const text = (row) => row.cells[column].textContent;
  rows.sort((a, b) => (descending ? -1 : 1) * (isNumeric ? key(a) - key(b) : naturally(text(a), text(b))));
  body.replaceChildren();
  rows.forEach((row) => body.append(row));
}

filter.addEventListener("input", applyFilter);
differing.addEventListener("change", applyFilter);
headers.forEach((header, column) => header.addEventListener("click", () => sortBy(header, column)));
document.getElementById("map").addEventListener("click", ({ target }) => {
  if (target.dataset.name === undefined) return;
  filter.value = target.dataset.name;
  applyFilter();
  filter.scrollIntoView();
});
