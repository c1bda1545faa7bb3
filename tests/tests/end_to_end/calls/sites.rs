//! Probes on emulated instructions count each call once, and leave none of its samples out.

use super::*;

const CALLS: u64 = 60;
/// The functions of `guarded_calls`, each with its faults in a call.
const SHAPES: [(&str, u64); 7] = [
    ("without_push", 1),
    ("straight", 1),
    ("after_branch", 1),
    ("recursive", 1),
    ("growing", 1),
    ("with_table", 1),
    ("trivial", 0),
];

#[track_caller]
fn assert_exact(sandbox: &Sandbox, program: &str) {
    let subjects: String = SHAPES.iter().map(|(name, _)| format!(" --calls {name}")).collect();
    let recording = sandbox.record(&format!("{FAULTS} {subjects} -- {program} shapes {CALLS}"));
    let calls = stats(sandbox)["calls"].take();
    for subject in calls["subjects"].as_array().unwrap() {
        let figures = [&subject["count"], &subject["endings"]["returned"], &subject["resumed"]];
        assert_eq!(figures, [CALLS, CALLS, 0], "{program}: {subject}");
    }
    // All the faults on purpose are at one address, and the last fault is one of them.
    let page = recording.samples.last().unwrap().addr;
    let on_page = recording.samples.iter().filter(|sample| sample.addr == page).count() as u64;
    assert_eq!(on_page, CALLS * SHAPES.iter().map(|it| it.1).sum::<u64>(), "{program}");
    assert_eq!(sandbox.stats().only_event().undecided, 0, "{program}");
}

#[test]
fn functions_of_each_shape_are_followed_exactly() {
    retry_if_emulated(|| assert_exact(&sandbox!(Alone), "guarded_calls"));
}

#[test]
fn and_so_they_are_at_each_level_of_optimisation() {
    let sandbox = sandbox!();
    let source = include_str!("../../../workloads/guarded_calls.c").replace("#pragma", "//");
    fs::write(sandbox.path("shapes.c"), source).unwrap();
    for flags in ["-O0", "-Os -fcf-protection", "-O3 -fno-omit-frame-pointer -fstack-protector-all"]
    {
        sandbox
            .run(&format!("cc {flags} -fno-optimize-sibling-calls shapes.c -o built"))
            .succeeds();
        assert_exact(&sandbox, "./built");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_stack_protector_spares_a_function_its_stepped_sites() {
    let listing = sandbox!().run("recorder list --funcs guarded_calls").succeeds().stdout;
    let sites = |name: &str| {
        listing.lines().find_map(|line| line.trim().strip_prefix(name)).unwrap().trim()
    };
    assert_eq!(sites("guarded "), "[function: 2 sites, 0 stepped]");
    assert_eq!(sites("unguarded "), "[function: 2 sites, 1 stepped]");
    assert_eq!(sites("straight "), "[function: 2 sites, 1 stepped]");
    assert_eq!(sites("trivial "), "[function: 1 site, 0 stepped]");
}
