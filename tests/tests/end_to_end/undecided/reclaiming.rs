//! A long recording frees what it no longer needs.

use std::fs;

use recorder_tests::process::wait_until;
use recorder_tests::sandbox;

use super::{EVERY_FAULT, Shell, write_build};

#[test]
fn a_deleted_binary_is_unpinned_when_its_process_has_gone() {
    let sandbox = sandbox!(Paired);
    for flags in ["--filter 'sym == side_a'", "--call-graph dwarf"] {
        write_build(&sandbox, "short-lived", false, 1);
        // recorder would copy a recently modified binary instead of mapping it, and /proc would not
        // show the copy.
        sandbox.run("touch -d 2020-01-01 short-lived").succeeds();
        let mut shell = Shell::record(&sandbox, &format!("{EVERY_FAULT} {flags}"));
        let maps = format!("/proc/{}/maps", shell.0.pid());
        let is_pinned = || fs::read_to_string(&maps).unwrap().contains("short-lived");
        shell.run("./short-lived 0 10 10");
        wait_until("the binary is read", is_pinned);
        shell.run("rm short-lived");
        wait_until("the binary is unpinned", || !is_pinned());
        shell.finish();
    }
}

#[test]
fn more_binaries_than_a_process_may_map_are_filtered_and_reported() {
    let sandbox = sandbox!();
    let count = 70_000;
    // Use a tmpfs, since /tmp may be slow at creating so many files.
    let script = format!(
        "mount -t tmpfs none m; cd m; \
         recorder record -e page-faults -c 1 -m 16M --side-band-pages 16M --filter sym==touch -- \
         many_binaries load ../bin/libtiny {count} keep; \
         recorder report -n --no-children --sort dso,sym | grep -c \"libtiny.* touch\""
    );
    fs::create_dir(sandbox.path("m")).unwrap();
    let outcome = sandbox.run(&format!("unshare -m sh -ec '{script}'")).succeeds();
    assert!(!outcome.stderr.contains("warning"), "{}", outcome.stderr);
    assert_eq!(outcome.stdout.trim(), count.to_string());
}

#[test]
fn after_many_names_a_new_one_is_still_dropped_in_the_kernel() {
    let sandbox = sandbox!();
    let flags = "-e page-faults -c 1 -m 1024 --side-band-pages 1024 --filter 'comm == wanted'";
    sandbox.record(&format!("{flags} -- two_sides 0 100000 0 names warm rest rest rest"));
    let event = sandbox.stats().only_event();
    assert!(event.filtered_in_kernel >= 90_000 && event.kept == 0, "{event:?}");
}
