//! What users without root can record, and what they are told about limits.

use std::os::unix::fs::MetadataExt;

use recorder_tests::faults::{Gated, KEEP_WANTED};
use recorder_tests::sandbox::USER;
use recorder_tests::{host, sandbox};

use crate::refusals::assert_refused;

/// Skips the test unless `perf_event_paranoid` lets ordinary users record. The tests change that
/// setting only in a VM.
macro_rules! require_default_paranoia {
    () => {
        if !host::can_have_default_paranoia() {
            return host::not_applicable("needs perf_event_paranoid = 2, as in `cargo xtask vm`");
        }
    };
}

#[test]
fn a_user_records_their_own_command_without_a_filter() {
    require_default_paranoia!();
    let sandbox = sandbox!();
    let user = sandbox.as_user(&[]);
    sandbox.run(&format!("{user} recorder record -- true")).succeeds();
    sandbox.run(&format!("{user} recorder record -e page-faults -c 1 -- faults 500 0")).succeeds();
    assert_eq!(sandbox.path("perf.data").metadata().unwrap().uid(), USER);
    assert_eq!(sandbox.functions()[0], ("touch_wanted".to_owned(), 500));
}

#[test]
fn a_filter_needs_both_capabilities_and_no_more() {
    require_default_paranoia!();
    let sandbox = sandbox!();
    for held in [&[][..], &["bpf"], &["perfmon"]] {
        assert_refused(&sandbox, &sandbox.as_user(held), KEEP_WANTED, &["CAP_BPF", "CAP_PERFMON"]);
    }
    let user = sandbox.as_user(&["bpf", "perfmon"]);
    sandbox.run(&format!("{user} recorder record {KEEP_WANTED} -- faults -c 1 80 80")).succeeds();
    let event = sandbox.stats().only_event();
    event.assert_balanced();
    assert_eq!(event.kept, 160);
}

#[test]
fn what_paranoia_forbids_names_the_setting() {
    require_default_paranoia!();
    let sandbox = sandbox!();
    for flags in ["-a", "-e page-faults:k", "-e page-faults --phys-data"] {
        assert_refused(&sandbox, &sandbox.as_user(&[]), flags, &["perf_event_paranoid"]);
    }
}

#[test]
fn a_folder_closed_to_the_user_is_refused() {
    require_default_paranoia!();
    let sandbox = sandbox!();
    assert_refused(&sandbox, &sandbox.as_user(&[]), "-o bin/out", &["bin", "ermission denied"]);
}

#[test]
fn scarce_locked_memory_shrinks_default_rings_but_not_chosen_ones() {
    require_default_paranoia!();
    let sandbox = sandbox!();
    let user = format!("prlimit --memlock=0:0 {}", sandbox.as_user(&[]));
    assert_refused(&sandbox, &user, "-e page-faults -m 4096", &["locked memory"]);
    let line = format!("{user} recorder record -e page-faults -c 1 -- faults 500 0");
    sandbox.run(&line).succeeds().says(&["locked memory"]);
    sandbox.stats().only_event().assert_balanced();
}

#[test]
fn a_soft_limit_on_locked_memory_is_raised() {
    require_default_paranoia!();
    let sandbox = sandbox!();
    let hard = rustix::process::getrlimit(rustix::process::Resource::Memlock).maximum;
    if hard.is_some_and(|bytes| bytes < host::cpus().len() as u64 * (2 << 20)) {
        return host::not_applicable("needs a hard limit of 2 MiB of locked memory for each CPU");
    }
    let user = format!("prlimit --memlock=0: {}", sandbox.as_user(&[]));
    let line = format!("{user} recorder record -e page-faults -m 1M -- true");
    sandbox.run(&line).succeeds().says(&["locked memory"]);
}

#[test]
fn open_files_are_raised_to_the_hard_limit_and_refused_beyond_it() {
    let sandbox = sandbox!();
    let workload = Gated::new(sandbox.spawn("faults -g -t 40 0 0"));
    let flags = format!("-e page-faults -p {}", workload.tids[0]);
    let capped = "prlimit --nofile=32:32 setpriv --bounding-set=-sys_resource";
    assert_refused(&sandbox, capped, &flags, &["open files"]);
    let line = format!("prlimit --nofile=32: recorder record {flags} -- sh -c 'ulimit -n'");
    let outcome = sandbox.run(&line).succeeds().says(&["open files"]);
    assert_eq!(outcome.stdout, "32\n", "the workload keeps its own limit");
}
