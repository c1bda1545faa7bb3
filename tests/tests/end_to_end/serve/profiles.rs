//! What the profiles hold.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use recorder_tests::agent::{Agent, Response};
use recorder_tests::browser::{Browser, Engine, key};
use recorder_tests::faults::{Gated, paced_times};
use recorder_tests::process::{Signal, wait_until};
use recorder_tests::sandbox;

use super::*;

#[test]
fn consecutive_windows_add_up_to_one_long_one() {
    let sandbox = sandbox!();
    let mut workload = Gated::new(sandbox.spawn("paced_faults"));
    let agent = Agent::start(&sandbox, &format!("{WANTED_FAULTS} -p {}", workload.tids[0]));
    let long = agent.client.ask(&format!("{PROFILE}?seconds=3.5"));
    let short = || agent.client.ask(&format!("{PROFILE}?seconds=0.5"));
    let mut next = short();
    sleep(Duration::from_millis(200));
    workload.process.send_line();
    let mut replies = Vec::new();
    for _ in 0..3 {
        replies.push(Response::read(next));
        next = short();
    }
    let pages = paced_times(&mut workload.process).len() as u64;
    replies.push(Response::read(next));
    let parts = Vec::from_iter(replies.into_iter().map(|reply| reply.ledger()[0]));
    assert!(
        parts[..3].iter().all(|&kept| kept > 0) && parts.iter().sum::<u64>() == pages,
        "{parts:?} of {pages}"
    );
    let [kept, _, lost] = Response::read(long).ledger();
    assert_eq!([kept, lost], [pages, 0]);
    assert_eq!(agent.client.get(&format!("{PROFILE}?last=1m")).ledger()[0], pages);
    assert_eq!(agent.client.get(&format!("{PROFILE}?last=0.5")).ledger()[0], 0);
    assert_eq!(
        agent.client.metric(r#"recorder_samples_total{event="page-faults",fate="kept"}"#),
        pages as f64
    );
}

#[test]
fn a_requests_filter_narrows_and_never_widens() {
    let sandbox = sandbox!();
    let agent = Agent::start(&sandbox, &format!("{WANTED_FAULTS} -a"));
    // The binary `copy` is deleted before any profile is requested.
    sandbox.run("cp -L bin/faults copy").succeeds();
    sandbox.run("sh -c 'faults 30 30; ./copy 20 20; sleep 0.5; rm copy'").succeeds();
    let ask = |filter: &str| agent.client.get(&format!("{PROFILE}?last=1m&filter={filter}"));
    let [kept, filtered, _] = ask("stack==main").ledger();
    assert!(kept == 50 && filtered >= 50, "{kept}, {filtered}");
    let cases = [
        ("comm==copy", 20),
        ("dso==faults", 30),
        ("sym==touch_wanted", 50),
        ("sym==touch_other", 0),
    ];
    for (filter, expected) in cases {
        assert_eq!(ask(filter).ledger()[0], expected, "{filter}");
    }
    let misspelt = ask("sym==touch_wantd").decompressed_text();
    assert!(
        misspelt.contains("near misses: `touch_wanted`") && misspelt.contains("only the last"),
        "{misspelt}"
    );
    agent.client.get("/flamegraph?filter=pid==1").refuses(404, "no sample to draw");
    let page = agent.client.get("/flamegraph").has_status(200);
    fs::write(sandbox.path("page.html"), page.body).unwrap();
    if let Some(page) = Browser::open(&sandbox, "page.html") {
        assert!(page.text("byId('caption').textContent").contains("page-faults: 50 samples kept"));
    }
}

#[test]
fn waits_have_their_own_path_and_only_the_time_that_was_asked_for() {
    let sandbox = sandbox!();
    let workload = Gated::new(sandbox.spawn("bursts 1"));
    let agent = Agent::start(&sandbox, &format!("--off-cpu -p {}", workload.tids[0]));
    sleep(Duration::from_millis(700));
    for query in ["last=0.5", "seconds=0.5"] {
        let text = agent.client.get(&format!("/debug/pprof/offcpu?{query}")).decompressed_text();
        assert!(
            ["off_cpu", "[sleeping]", "main", "bursts"].iter().all(|it| text.contains(it)),
            "{text}"
        );
        let seconds: f64 =
            text.split_once(" s kept").unwrap().0.rsplit(' ').next().unwrap().parse().unwrap();
        assert!((0.45..0.7).contains(&seconds), "{query}: {seconds}");
    }
    let running = agent.client.get(&format!("{PROFILE}?last=1m")).decompressed_text();
    assert!(running.contains("cpu-clock:I: 0 samples kept") && !running.contains("[sleeping]"));
    // `serve` exits when its target does.
    workload.process.finish().succeeds();
    agent.process.wait().succeeds();
}

#[test]
fn a_profile_says_when_its_filter_was_changed() {
    let sandbox = sandbox!();
    let mut workload = Gated::new(sandbox.spawn("bursts 10"));
    fs::write(sandbox.path("filter"), "pid == 1").unwrap();
    let flags = format!("-e page-faults -c 1 --filter-file filter -p {}", workload.tids[0]);
    let agent = Agent::start(&sandbox, &flags);
    for (text, answer, is_refused) in
        [("sym == touch_wanted", "is now", 0.0), ("sym ==", "stays", 1.0)]
    {
        workload.work();
        fs::write(sandbox.path("filter"), text).unwrap();
        agent.process.signal(Signal::HUP);
        wait_until("it has read the file", || agent.process.read_stderr().contains(answer));
        assert_eq!(agent.client.metric("recorder_filter_refused"), is_refused);
    }
    workload.work();
    let ask = |query: &str| agent.client.get(&format!("{PROFILE}?{query}")).decompressed_text();
    let (whole, later) = (ask("last=1m"), ask("seconds=0.2"));
    let told = [
        "20 samples kept",
        "filter pid == 1 (changed once since)",
        " s on: filter sym == touch_wanted",
    ];
    assert!(told.iter().all(|it| whole.contains(it)), "{whole}");
    assert!(
        later.contains("; filter sym == touch_wanted") && !later.contains("changed"),
        "{later}"
    );
    assert_eq!(agent.client.metric("recorder_filter_changes_total"), 1.0);
    agent.stop();
}

#[test]
fn a_command_has_the_functions_of_its_runtime() {
    let sandbox = sandbox!();
    fs::write(sandbox.path("split.py"), include_str!("../../../programs/split.py")).unwrap();
    fs::write(sandbox.path("split.js"), include_str!("../../../programs/split.js")).unwrap();
    for (program, rest) in [("python3", "split.py 100"), ("node", "split.js 100")] {
        if sandbox.has_program(program) {
            let agent = Agent::start(&sandbox, &format!("-F 499 --runtimes -- {program} {rest}"));
            wait_until("its function is sampled", || {
                agent.client.get(&format!("{PROFILE}?seconds=0.3&filter=stack==thirty")).ledger()[0]
                    > 10
            });
            agent.process.signal(Signal::TERM);
            agent.process.wait();
        }
    }
}

#[test]
fn a_served_page_pins_its_time_and_has_controls_and_warnings() {
    let sandbox = sandbox!();
    let target = sandbox.spawn("shop 1000000");
    let agent = Agent::start(&sandbox, &format!("--wall -F 100 -p {} --descendants", target.pid()));
    let Some(page) = Browser::start(&sandbox, Engine::Chromium) else { return };
    sleep(Duration::from_millis(500));
    page.visit(&agent.client.url("/flamegraph?last=1m&filter=sym!=rendr"));
    let warnings = page.text_of("warnings");
    assert!(
        warnings.contains("only the last") && warnings.contains("near misses: `render`"),
        "{warnings}"
    );
    page.choose("pid", 2);
    let figures =
        || [page.text_of("status"), page.shares(), page.read("shown.figures.whole").to_string()];
    let (first, link) = (figures(), page.text("location.href"));
    assert!(link.contains("from=") && !link.contains("last="), "{link}");
    sleep(Duration::from_millis(600));
    page.reload();
    assert_eq!(figures(), first);

    let submit = |expected: &str| {
        page.press(key::ENTER);
        wait_until("the page loads", || {
            page.read(&format!("document.readyState == 'complete' && {expected}")) == true
        });
    };
    page.type_into("filter", "stack == render");
    submit("location.search.includes('render')");
    assert!(
        page.shares().contains("render")
            && !page.shares().contains("browse")
            && page.text_of("status").starts_with("Process "),
        "{}",
        page.shares()
    );
    let earlier = page.text("byId('to').value");
    page.choose("last", 1);
    page.tab_to("filter");
    submit(&format!("byId('to').value > '{earlier}'"));
    let hostile = "\"><script>ran=1</script>";
    page.type_into("filter", hostile);
    submit("!document.getElementById('flame')");
    let seen =
        page.read("[document.querySelector('[name=filter]').value, document.scripts.length]");
    assert!(
        seen == serde_json::json!([hostile, 0])
            && page.text("document.body.innerText").contains("bad filter"),
        "{seen}"
    );
    page.visit(&link);
    assert_eq!(figures(), first);

    let query = link.split(['?', '#']).nth(1).unwrap();
    let pinned = || {
        agent.client.get(&format!("{PROFILE}?{query}&root=handle&hide=render")).profile().stacks()
    };
    let stacks = pinned();
    assert!(
        !stacks.is_empty()
            && stacks.iter().all(|it| it.functions.first().is_some_and(|it| it == "handle"))
    );
    assert!(
        stacks.iter().all(|it| !it.functions.contains(&"render".into()))
            && pinned().len() == stacks.len()
    );
    agent
        .client
        .get("/flamegraph?from=2020-01-01T00:00Z&to=2020-01-01T00:01Z")
        .refuses(404, "no longer reaches");
}
