"use strict";
// Token text enters the page only as text nodes. Only the rows that have been scrolled to exist.
const PAGE = 100;
const $ = (id) => document.getElementById(id);
const { tokens, prompts } = JSON.parse($("data").textContent);
const folded = tokens.map((token) => token[1].toLowerCase());
let matches = [];

function make(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function showEvidence([id, text, verdict, flags, evidence, reasons]) {
  const parts = [make("h2", "", make("span", "token", text), ` id ${id}: ${verdict} ${flags}`)];
  for (const [heading, reason] of Object.entries(reasons)) {
    parts.push(make("p", "", make("b", "", `${heading}: `), reason));
  }
  evidence.forEach(([reply, passed], number) => {
    const [name, before, after] = prompts[number];
    const outcome = passed ? "pass" : "fail";
    const prompt = make("pre", "", before, make("mark", "", text.slice(1, -1)), after);
    const summary = make("summary", "", `${name}: `, make("b", outcome, outcome), " with ");
    summary.append(make("span", "token", reply));
    parts.push(make("details", "", summary, prompt));
  });
  if (!evidence.length) parts.push("This token is put to no probe.");
  $("evidence").lastElementChild.replaceChildren(...parts);
  $("evidence").showModal();
}

function showMore() {
  const shown = $("rows").childElementCount;
  for (const token of matches.slice(shown, shown + PAGE)) {
    const [id, text, verdict, flags, evidence] = token;
    const cells = [["", id], ["token", text], [verdict, verdict], ["", flags]];
    cells.push(["token", evidence.length ? evidence[0][0] : ""]);
    const row = make("tr", "", ...cells.map((cell) => make("td", ...cell)));
    row.tabIndex = 0;
    row.onclick = () => showEvidence(token);
    row.onkeydown = (event) => {
      if (event.key !== "Enter") return;
      event.preventDefault();
      showEvidence(token);
    };
    $("rows").append(row);
  }
  $("more").hidden = $("rows").childElementCount === matches.length;
}

function search() {
  const query = $("search").value.toLowerCase();
  const kind = $("kind").value;
  matches = tokens.filter(
    ([id, , verdict, flags], index) =>
      (verdict === kind || flags.includes(kind)) &&
      (folded[index].includes(query) || String(id) === query.trim()),
  );
  const counts = [matches, tokens].map((list) => list.length.toLocaleString("en"));
  $("count").textContent = `${counts.join(" of ")} tokens. Choose one for the evidence.`;
  $("rows").replaceChildren();
  $("window").scrollTop = 0;
  showMore();
}

$("search").oninput = $("kind").onchange = search;
$("more").onclick = showMore;
new IntersectionObserver(([end]) => end.isIntersecting && showMore()).observe($("more"));
search();
