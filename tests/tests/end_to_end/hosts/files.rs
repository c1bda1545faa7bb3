//! The eBPF program identifies a binary by its file, so it need not wait for userspace to tell it
//! about each process.

use std::fs;

use recorder_tests::{host, sandbox};

const FAULTS: &str = "-e page-faults:u -c 1 -m 4096";

#[test]
fn short_lived_processes_of_a_known_binary_are_dropped_in_the_kernel() {
    if !host::kernel_is_at_least(5, 17) {
        return host::not_applicable("needs Linux 5.17");
    }
    let sandbox = sandbox!();
    let script = "for i in $(seq 60); do faults 1 400; done";
    sandbox.record(&format!("{FAULTS} --filter 'sym == touch_wanted' -- sh -c '{script}'"));
    let event = sandbox.stats().only_event();
    event.assert_balanced();
    assert!(event.kept == 60 && event.filtered_in_kernel > event.filtered / 2, "{event:?}");
}

/// Each stage of the script runs for long enough that userspace publishes the file's facts to the
/// kernel.
#[test]
fn a_file_that_is_renamed_linked_or_overwritten_is_another() {
    let sandbox = sandbox!();
    sandbox.run("cp -L bin/faults app").succeeds();
    let (from, to) = (b"touch_wanted\0", b"touch_wasted\0");
    let mut bytes = fs::read(sandbox.path("app")).unwrap();
    // Make a binary of the same size and code, but with another function name and build id.
    for at in Vec::from_iter((0..bytes.len()).filter(|&at| bytes[at..].starts_with(from))) {
        bytes[at..][..to.len()].copy_from_slice(to);
    }
    let id = bytes.windows(8).position(|window| window == b"\x03\0\0\0GNU\0").unwrap() + 8;
    bytes[id] ^= 1;
    fs::write(sandbox.path("changed"), bytes).unwrap();
    let script = "run() { for i in 1 2 3 4 5 6 7 8; do ./$1 $2 0; sleep .02; done; }; cp app first; \
        cat changed > app; run app 1; cat first > app; run app 10; ln app link; run link 1; \
        mv app moved; run moved 1; rm link; mv moved app; run app 100";
    sandbox.record(&format!(
        "{FAULTS} --filter 'sym == touch_wanted, dso == app' -- sh -c '{script}'"
    ));
    let event = sandbox.stats().only_event();
    assert_eq!((event.kept, event.undecided), (880, 0), "{event:?}");
}
