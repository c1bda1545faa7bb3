//! For seeded choices, the page's figures are those of `report` with the flags that it offers.

use std::collections::BTreeMap;

use recorder_tests::browser::{Browser, Engine, key};
use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;
use serde_json::Value;

use super::super::json;
use super::folded;

const SEARCHES: [&str; 5] = ["render", "PAY", "mutex", "[sleeping]", "e (w"];

/// What the user can see.
const VISIBLE: &str = "['status', 'flag', 'matched', 'rows', 'callers', 'callees', 'figures']
    .filter(id => byId(id).checkVisibility()).map(id => byId(id).textContent)
    .concat([...document.querySelectorAll('select, input')].map(it => it.type == 'checkbox' ? it.checked : it.value))";

fn number(value: &Value) -> u64 {
    value.as_f64().unwrap() as u64
}

#[track_caller]
fn assert_equal_to_report(sandbox: &Sandbox, page: &Browser) {
    let (command, status) = (page.text_of("flag"), page.text_of("status"));
    if page.text_of("offer-text").starts_with("No flags") {
        return assert!(status.contains("no samples") || status.contains("[unknown]"), "{status}");
    }
    let flags = command.strip_prefix("recorder report").unwrap();
    let report = json(sandbox, &format!("report {flags} --sort sym"));
    let mut tables = [&report["wall"]].into_iter().chain(report["events"].as_array().unwrap());
    let Some(table) = tables.find(|it| it["samples"].as_u64() > Some(0)) else {
        return assert!(status.contains("no samples"), "{command}: {status}");
    };
    let (samples, period) = (number(&table["samples"]), number(&table["period"]));
    assert!(
        status.replace(',', "").contains(&format!("— {samples} sample")),
        "{command}: {samples}: {status}"
    );
    assert_eq!(number(&page.read("shown.figures.whole")), period, "{command}");

    let mut rows = BTreeMap::<_, Vec<_>>::new();
    for row in table["rows"].as_array().unwrap() {
        let level = if row["kernel"] == true { "[k] " } else { "" };
        rows.entry(format!("{level}{}", row["symbol"].as_str().unwrap())).or_default().push(row);
    }
    let listed = page.read("[...byId('rows').rows].map(row => [row.querySelector('button').value, row.cells[0].lastChild.data, row.cells[1].lastChild.data])");
    let listed: Vec<[String; 3]> = serde_json::from_value(listed).unwrap();
    assert!(!listed.is_empty() || !page.text("view.search").is_empty(), "{command}");
    // Where a function's bounds are unknown, `report` has a row for each address.
    for [name, own, total] in
        listed.iter().filter(|[name, ..]| !name.ends_with(']') || name.contains("+0x"))
    {
        let rows = rows.get(name).unwrap_or_else(|| panic!("{command}: no {name}"));
        // It also has a row for each function into which one is inlined.
        let figures = [(own, "percent"), (total, "children_percent")];
        for (shown, key) in &figures[..if rows.len() == 1 { 2 } else { 1 }] {
            let expected: f64 = rows.iter().map(|row| row[key].as_f64().unwrap()).sum();
            let shown = shown.trim_end_matches('%').parse().unwrap_or(0.0);
            assert!(
                (expected - shown).abs() < 0.051,
                "{command}: {name} has {shown}, not {expected}"
            );
        }
    }

    let search = page.text("view.search").to_lowercase();
    if !search.is_empty() {
        let stacks = folded(sandbox, flags);
        let is_match = |stack: &str| {
            let mut own = stack.split(';').take_while(|name| !name.starts_with("[woken by"));
            own.any(|name| name.to_lowercase().contains(&search))
        };
        let matching: u64 = stacks.iter().filter(|it| is_match(it.0)).map(|it| it.1).sum();
        let said = page.text_of("matched");
        let shown = said.split_once("% of the selection").map_or(0.0, |it| it.0.parse().unwrap());
        assert!(
            (100.0 * matching as f64 / period as f64 - shown).abs() < 0.051,
            "{command}: {matching}: {said}"
        );
    }
}

/// Makes some choices with real keys and clicks.
fn choose_at_random(page: &Browser, rng: &mut fastrand::Rng) {
    let options = |id: &str| {
        number(&page.read(&format!("byId('{id}').checkVisibility() * byId('{id}').length")))
    };
    let mut lists = vec!["call", "pid", "tid", "value", "state"];
    rng.shuffle(&mut lists);
    for id in lists.into_iter().take(2) {
        if let count @ 1.. = options(id) {
            page.choose(id, rng.u64(..count.min(12)));
        }
    }
    if page.read("hasMap && !view.call") == true && rng.u8(..4) > 0 {
        let cells = number(&page.read("facts.cells"));
        let [from, to] = [(); 2].map(|()| page.at_cell(&rng.u64(..cells).to_string()));
        page.drag(from, to);
    }
    if rng.bool() {
        page.type_into("search", SEARCHES[rng.usize(..SEARCHES.len())]);
    }
}

fn explore(engine: Engine, seed: u64) {
    let sandbox = sandbox!();
    let label = "--label 'kind=str(kind)'";
    sandbox.record(&format!("--wall --wakers {label} -- shop 150"));
    sandbox
        .run(&format!(
            "recorder record --wall --calls handle --slower-than 500us {label} -o calls -- shop 60"
        ))
        .succeeds();
    sandbox
        .run("recorder record --heap --alloc-interval 64K -o heap -- allocations phases 1")
        .succeeds();
    let Some(page) = Browser::start(&sandbox, engine) else { return };
    let mut rng = fastrand::Rng::with_seed(seed);
    let exports = [
        ("", 5),
        ("-i calls", 4),
        ("-i calls --call 2", 1),
        ("--time 10%-30%,50%-90%", 1),
        ("--time 10%-90% --filter 'comm == shop' --hide '*mutex*' --root handle", 2),
        ("-i heap", 2),
    ];
    for (index, (flags, rounds)) in exports.into_iter().enumerate() {
        sandbox.run(&format!("recorder export {flags} -o {index}.html")).succeeds();
        page.load(&format!("{index}.html"));
        page.click_on("table-tab");
        assert_equal_to_report(&sandbox, &page);
        for _ in 0..rounds {
            choose_at_random(&page, &mut rng);
            assert_equal_to_report(&sandbox, &page);
            let before = page.read(VISIBLE);
            page.reload();
            assert_eq!(page.read(VISIBLE), before);
            page.click_on("reset");
        }
    }

    // A call's cells also have the calls around it, which run other functions.
    page.load("1.html");
    page.click_on("table-tab");
    for rank in [1, 7, 30] {
        page.choose("call", rank);
        assert!(page.text_of("flag").ends_with(&format!("--call {rank}")));
        assert_equal_to_report(&sandbox, &page);
        let rows = page.text_of("rows");
        assert_eq!(
            ["browse", "render", "pay"].iter().filter(|it| rows.contains(*it)).count(),
            1,
            "{rows}"
        );
    }
    page.press(key::ESCAPE);
    page.load("0.html");
    page.click_on("table-tab");
    for value in 1..=3 {
        page.choose("value", value);
        assert_equal_to_report(&sandbox, &page);
    }
}

#[test]
fn in_chromium() {
    explore(Engine::Chromium, 1);
}

#[test]
fn in_firefox() {
    explore(Engine::Firefox, 2);
}
