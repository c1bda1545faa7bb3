//! Probes on emulated instructions count each call once, and leave none of its samples out.

use super::*;

const CALLS: u64 = 60;
/// The functions of `guarded_calls`, each with its faults in all calls.
const SHAPES: [(&str, u64); 9] = [
    ("without_push", CALLS),
    ("straight", CALLS),
    ("after_branch", CALLS),
    ("recursive", CALLS),
    ("growing", CALLS),
    ("with_table", CALLS),
    ("last_branch", CALLS),
    ("first_branch", CALLS / 2),
    ("trivial", 0),
];

#[track_caller]
fn assert_exact(sandbox: &Sandbox, program: &str) {
    SHAPES.chunks(5).for_each(|shapes| assert_shapes_exact(sandbox, program, shapes));
}

#[track_caller]
fn assert_shapes_exact(sandbox: &Sandbox, program: &str, shapes: &[(&str, u64)]) {
    let subjects: String = shapes.iter().map(|(name, _)| format!(" --calls {name}")).collect();
    let recording = sandbox.record(&format!("{FAULTS} {subjects} -- {program} shapes {CALLS}"));
    let calls = stats(sandbox)["calls"].take();
    for subject in calls["subjects"].as_array().unwrap() {
        let figures = [&subject["count"], &subject["endings"]["returned"], &subject["resumed"]];
        assert_eq!(figures, [CALLS, CALLS, 0], "{program}: {subject}");
    }
    // All the faults on purpose are at one address, and the last fault is one of them.
    let page = recording.samples.last().unwrap().addr;
    let on_page = recording.samples.iter().filter(|sample| sample.addr == page).count() as u64;
    assert_eq!(on_page, shapes.iter().map(|it| it.1).sum::<u64>(), "{program}");
    assert_eq!(sandbox.stats().only_event().undecided, 0, "{program}");
}

#[test]
fn functions_of_each_shape_are_followed_exactly() {
    assert_exact(&sandbox!(Alone), "guarded_calls");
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
fn a_jump_before_its_return_spares_a_function_its_stepped_sites() {
    let listing = sandbox!().run("recorder list --funcs guarded_calls").succeeds().stdout;
    let sites = |name: &str| {
        listing.lines().find_map(|line| line.trim().strip_prefix(name)).unwrap().trim()
    };
    assert_eq!(sites("guarded "), "[function: 2 sites, 0 stepped]");
    assert_eq!(sites("unguarded "), "[function: 2 sites, 1 stepped]");
    assert_eq!(sites("straight "), "[function: 2 sites, 1 stepped]");
    assert_eq!(sites("trivial "), "[function: 1 site, 0 stepped]");
    assert_eq!(sites("last_branch "), "[function: 3 sites, 1 stepped]");
}
