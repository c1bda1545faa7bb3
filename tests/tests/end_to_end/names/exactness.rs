//! Filtering while recording keeps what filtering afterwards keeps, from the first sample on.
//!
//! Steps run both right after a change, which userspace has yet to see, and after a `rest`, when
//! the kernel can decide. `RECORDER_SEED` selects other combinations.

use std::fs;

use fastrand::Rng;
use recorder_tests::faults::WANTED;
use recorder_tests::{host, sandbox};

use super::play::{Case, PAGES, by_step, case, perform, scenes};

const EVERYTHING: &str = "parse emit read rest parse next read load=bin/libalpha rest \
    thread name=worker-1 parse emit rest load=bin/libomega name=worker-2 parse read end \
    fork parse end fork name=child rest emit exec=scenes_no_pie parse rest emit end \
    exec=scenes_no_pie parse next rest emit load=bin/libalpha exec=scenes emit rest parse";

fn terms() -> Vec<Case> {
    vec![
        case("comm == worker-1", |s| s.comm == "worker-1"),
        case("dso == scenes_no_pie", |s| s.dso == "scenes_no_pie"),
        case("sym == json_parse", |s| s.function == "json_parse"),
        case("stack == handle_request", |s| s.caller == "handle_request"),
        case("stack == vfs_read", |s| s.in_kernel()),
        case("mode == kernel", |s| s.in_kernel()),
        case("comm != scenes", |s| s.comm != "scenes"),
        case("comm ~ \"worker-*\"", |s| s.comm.starts_with("worker-")),
        case("comm !~ \"*-[12]\"", |s| !s.comm.starts_with("worker-")),
        case("comm in {child, worker-2}", |s| s.comm == "child" || s.comm == "worker-2"),
        case("dso != scenes", |s| s.dso != "scenes"),
        case("dso ~ \"lib?????\"", |s| s.dso.starts_with("lib")),
        case("dso !~ \"scenes*\"", |s| !s.dso.starts_with("scenes")),
        case("dso ~ \"/*/libomega\"", |s| s.dso == "libomega"),
        case("dso == \"[kernel.kallsyms]\"", |s| s.in_kernel()),
        case("sym != json_emit", |s| s.function != "json_emit"),
        case("sym ~ \"json_*\"", |s| s.function.starts_with("json_")),
        case("sym !~ \"*_touch\"", |s| !s.function.ends_with("_touch")),
        case("stack == json_emit", |s| s.function == "json_emit"),
        case("stack != flush_log", |s| s.caller != "flush_log"),
        case("stack ~ \"flush_*\"", |s| s.caller == "flush_log"),
        case("stack !~ \"handle_*\"", |s| s.caller != "handle_request"),
        case("mode == user", |s| !s.in_kernel()),
        case("addr in 0x200000000000..0x210000000000", |s| s.step < 16),
    ]
}

#[test]
fn each_kind_of_name_is_exact() {
    perform(&sandbox!(), EVERYTHING, &terms()[..6]);
}

#[test]
fn every_operator_is_exact() {
    let sandbox = sandbox!();
    for batch in terms()[6..].chunks(6) {
        perform(&sandbox, EVERYTHING, batch);
    }
}

fn combination(rng: &mut Rng, depth: u32) -> Case {
    if depth == 0 {
        let mut terms = terms();
        return terms.swap_remove(rng.usize(..terms.len()));
    }
    let shallower = rng.u32(..depth);
    let [(a, first), (b, second)] = [depth - 1, shallower].map(|depth| combination(rng, depth));
    match rng.u8(..5) {
        0 => case(&format!("({a} && {b})"), move |s| first(s) && second(s)),
        1 => case(&format!("({a}, not {b})"), move |s| first(s) && !second(s)),
        2 => case(&format!("!({a} or {b})"), move |s| !(first(s) || second(s))),
        _ => case(&format!("({a} || {b})"), move |s| first(s) || second(s)),
    }
}

#[test]
fn generated_combinations_are_exact() {
    let sandbox = sandbox!();
    let mut rng = host::seeded();
    let scenes = scenes(EVERYTHING);
    let mut selective = std::iter::repeat_with(|| combination(&mut rng, 3))
        .filter(|(_, keeps)| scenes.iter().any(keeps) && !scenes.iter().all(keeps));
    for _ in 0..4 {
        perform(&sandbox, EVERYTHING, &selective.by_ref().take(6).collect::<Vec<_>>());
    }
}

#[test]
fn a_library_that_replaces_another_at_its_address_is_told_apart() {
    let sandbox = sandbox!();
    let steps = "rest load=bin/libalpha load=bin/libomega rest load=bin/libalpha rest \
        load=bin/libomega load=bin/libalpha";
    let cases = [
        case("dso == libalpha", |s| s.dso == "libalpha"),
        case("dso != libalpha", |s| s.dso == "libomega"),
        case("sym == omega_touch", |s| s.dso == "libomega"),
        case("stack == alpha_touch", |s| s.dso == "libalpha"),
    ];
    // With `hold`, the kernel has each library's facts by the time that the library is replaced.
    for steps in [steps.to_owned(), format!("hold {steps}")] {
        let printed = perform(&sandbox, &steps, &cases);
        let addresses: Vec<_> = printed.lines().collect();
        assert_eq!(addresses, [addresses[0]; 5], "the libraries did not share an address");
    }
}

#[test]
fn processes_that_live_a_millisecond_are_exact() {
    let steps = "fork parse end fork exec=scenes_no_pie emit parse end ".repeat(15);
    let cases = [
        case("sym == json_parse", |s| s.function == "json_parse"),
        case("dso == scenes", |s| s.dso == "scenes"),
        case("comm == scenes_no_pie, stack == flush_log", |s| s.caller == "flush_log"),
    ];
    perform(&sandbox!(), &steps, &cases);
}

#[test]
fn a_function_answers_to_each_of_its_names() {
    let names =
        ["reader_next", "_ZN4json6Reader4nextEv", "json::Reader::next()", "json::Reader::next"];
    let cases =
        names.map(|name| case(&format!("sym == \"{name}\""), |s| s.function == "reader_next"));
    perform(&sandbox!(), "next parse rest next emit", &cases);
}

#[test]
fn a_kernel_function_is_matched() {
    let sandbox = sandbox!();
    sandbox.record("-e page-faults:k -c 1 -d -- scenes read");
    let lines = super::play::json_lines(&sandbox, "-F ip,sym,addr");
    let fault = lines.iter().find(|line| line["addr"] == format!("{:#x}", WANTED.start)).unwrap();
    let cases = [
        case(&format!("sym == {}", fault["symbol"]), |s| s.in_kernel()),
        case(&format!("sym != {}", fault["symbol"]), |s| !s.in_kernel()),
    ];
    perform(&sandbox, "read parse rest read parse", &cases);
}

#[test]
fn generated_code_is_matched_by_its_map_file() {
    if !cfg!(target_arch = "x86_64") {
        return host::not_applicable("needs x86-64");
    }
    let sandbox = sandbox!();
    let flags = "-e page-faults -c 1 -d --filter 'sym == jitted_store'";
    let pid = sandbox.run(&format!("recorder record {flags} -- scenes parse rest jit")).succeeds();
    fs::remove_file(format!("/tmp/perf-{}.map", pid.stdout.trim())).unwrap();
    assert_eq!(by_step(&sandbox.recording().samples), [(2, PAGES)].into());
}

#[test]
fn a_filter_of_256_names_is_exact() {
    let absent = |terms: &[&str], operator: &str, count: usize| -> Vec<String> {
        let terms = terms.iter().cycle().take(count).enumerate();
        terms.map(|(index, term)| format!("{term} {operator} absent_{index}")).collect()
    };
    let mixed = ["comm", "dso", "sym", "stack"];
    let nested = absent(&mixed, "!=", 64).iter().enumerate().fold(
        "sym == json_emit".to_owned(),
        |inner, (level, test)| match level % 2 {
            0 => format!("({test} && {inner})"),
            _ => format!("(!{test} || {inner})"),
        },
    );
    let any_of = absent(&mixed, "==", 255).join(" || ") + " || stack == handle_request";
    let none_of = absent(&mixed, "!=", 255).join(", ") + ", comm == worker";
    let stacks = absent(&["stack"], "==", 255).join(" || ") + " || stack == flush_log";
    let cases = [
        case(&any_of, |s| s.caller == "handle_request"),
        case(&none_of, |s| s.comm == "worker"),
        case(&stacks, |s| s.caller == "flush_log"),
        case(&nested, |s| s.function == "json_emit"),
    ];
    perform(&sandbox!(), "parse emit rest parse emit read name=worker parse emit", &cases);
}

#[test]
fn nearly_all_drops_happen_in_the_kernel() {
    let sandbox = sandbox!();
    let filters = ["comm == worker", "dso == libalpha", "sym == json_emit", "stack == flush_log"];
    let events = filters.map(|filter| format!("-e page-faults --filter '{filter}'")).join(" ");
    let steps = "pages=1000 emit load=bin/libalpha pages=1000000 parse exec=scenes_no_pie \
        pages=1000000 parse pages=1000 name=worker emit";
    sandbox.record(&format!("{events} -c 100 -- scenes {steps}"));
    for event in &sandbox.stats().events[..filters.len()] {
        assert!(event.kept >= 9 && event.filtered >= 19_000, "{event:?}");
        assert!(event.filtered_in_kernel * 100 >= event.filtered * 99, "{event:?}");
    }
}
