// The controls of a page that `serve` made. They load another page, since the samples are on the server.

function startServed() {
  if (!facts.served || location.protocol === "file:") return;
  const { pinned } = facts.served, query = new URLSearchParams(location.search);
  const setTime = (parameters, time) => {
    ["seconds", "last", "from", "to"].forEach(key => parameters.delete(key));
    Object.entries(time).forEach(([key, value]) => value && parameters.set(key, value));
    return "?" + parameters;
  };
  // "The last minute" would be another minute after a reload, or for a colleague.
  if (pinned) history.replaceState(null, "", setTime(query, { from: pinned[0], to: pinned[1] }) + location.hash);
  const fillIn = () => {
    [byId("from").value, byId("to").value] = pinned ?? ["", ""];
    [byId("last").value, byId("filter").value] = ["", query.getAll("filter").join(", ")];
    byId("from").disabled = byId("to").disabled = false;
  };
  // Back can restore the page with what was typed into it.
  addEventListener("pageshow", fillIn);
  fillIn();
  for (const option of [...byId("last").options].slice(1)) option.text = "the last " + (option.value = option.text);
  byId("served").hidden = false;
  byId("last").onchange = () => {
    byId("from").disabled = byId("to").disabled = !!byId("last").value;
  };
  byId("served").onsubmit = event => {
    event.preventDefault();
    const next = new URLSearchParams(query), [last, from, to, filter] = ["last", "from", "to", "filter"].map(id => byId(id).value.trim());
    next.delete("filter");
    if (filter) next.set("filter", filter);
    const search = setTime(next, last ? { last } : { from, to });
    if (search === location.search) location.reload();
    else location.assign(search + addressOf({ ...view, time: "" }));
  };
}
