//! Each target selects its tasks, and tasks that were already running get their symbols.

use std::fs;

use recorder_tests::cgroup::Cgroup;
use recorder_tests::faults::{Gated, KEEP_WANTED, sorted_addresses, wanted_addresses};
use recorder_tests::perf_data::PerfData;
use recorder_tests::sandbox::{Sandbox, USER};
use recorder_tests::{host, sandbox};

const PAGES: u64 = 100;

/// Starts `faults` with two threads, held before its work. It forks one child once it is released.
fn gated(sandbox: &Sandbox, prefix: &str) -> Gated {
    Gated::new(sandbox.spawn(&format!("{prefix} faults -g -t 1 -c 1 {PAGES} 50")))
}

#[track_caller]
fn record_work(sandbox: &Sandbox, target: &str, workloads: &mut [Gated]) -> PerfData {
    let recorder = sandbox.attach(&format!("{KEEP_WANTED} {target}"));
    workloads.iter_mut().for_each(Gated::work);
    recorder.finish().succeeds();
    sandbox.recording()
}

/// Checks that all three workers of one workload were recorded, and nothing else.
#[track_caller]
fn assert_only(sandbox: &Sandbox, recording: &PerfData, workload: &Gated) {
    assert_eq!(sorted_addresses(&recording.samples), wanted_addresses(0..3, PAGES));
    assert!(recording.samples.iter().any(|sample| sample.pid == workload.tids[0]));
    assert_eq!(sandbox.functions(), [("touch_wanted".to_owned(), 3 * PAGES)]);
}

#[test]
fn a_process_is_recorded_with_its_threads_and_later_children() {
    let sandbox = sandbox!();
    let mut workloads = [gated(&sandbox, ""), gated(&sandbox, "")];
    let recording = record_work(&sandbox, &format!("-p {}", workloads[0].tids[0]), &mut workloads);
    assert_only(&sandbox, &recording, &workloads[0]);
    sandbox.stats().only_event().assert_balanced();
    for perf in sandbox.perfs() {
        let script = sandbox.run(&format!("{perf} script -F comm,ip,sym")).succeeds().stdout;
        let named =
            |line: &&str| line.trim().starts_with("faults") && line.ends_with("touch_wanted");
        assert_eq!(script.lines().filter(named).count() as u64, 3 * PAGES, "{perf}");
    }
}

#[test]
fn several_processes_are_recorded_together() {
    let sandbox = sandbox!();
    let mut workloads = [gated(&sandbox, ""), gated(&sandbox, ""), gated(&sandbox, "")];
    let target = format!("-p {},{}", workloads[0].tids[0], workloads[2].tids[0]);
    assert_eq!(record_work(&sandbox, &target, &mut workloads).samples.len() as u64, 6 * PAGES);
}

#[test]
fn a_thread_is_recorded_alone() {
    let sandbox = sandbox!();
    let mut workloads = [gated(&sandbox, "")];
    let recording = record_work(&sandbox, &format!("-t {}", workloads[0].tids[1]), &mut workloads);
    assert_eq!(sorted_addresses(&recording.samples), wanted_addresses(1..2, PAGES));
    assert_eq!(sandbox.functions(), [("touch_wanted".to_owned(), PAGES)]);
}

#[test]
fn all_cpus_include_tasks_that_were_running() {
    let sandbox = sandbox!();
    let mut workloads = [gated(&sandbox, "")];
    let recording = record_work(&sandbox, "-a", &mut workloads);
    assert_only(&sandbox, &recording, &workloads[0]);
}

#[test]
fn a_cpu_list_leaves_out_the_other_cpus() {
    let [first, .., last] = host::cpus()[..] else { return host::skip("needs two CPUs") };
    let sandbox = sandbox!();
    let pinned = |cpu| gated(&sandbox, &format!("taskset -c {cpu}"));
    let mut workloads = [pinned(first), pinned(last)];
    let recording = record_work(&sandbox, &format!("-C {last}"), &mut workloads);
    assert_only(&sandbox, &recording, &workloads[1]);
    assert!(recording.samples.iter().all(|sample| sample.cpu == last));

    let target = format!("-C {last},{first}-{first}");
    let recording = record_work(&sandbox, &target, &mut [pinned(first), pinned(last)]);
    assert_eq!(recording.samples.len() as u64, 6 * PAGES);
}

#[test]
fn a_user_is_recorded_without_the_others() {
    let sandbox = sandbox!();
    let mut workloads = [gated(&sandbox, &sandbox.as_user(&[])), gated(&sandbox, "")];
    let recording = record_work(&sandbox, &format!("-u {USER}"), &mut workloads);
    assert_only(&sandbox, &recording, &workloads[0]);
}

#[test]
fn a_cgroup_is_recorded_without_the_others() {
    let sandbox = sandbox!();
    let Some(cgroup) = Cgroup::create("target") else { return };
    let mut workloads = [gated(&sandbox, ""), gated(&sandbox, "")];
    cgroup.add(workloads[0].tids[0]);
    let recording = record_work(&sandbox, &format!("-G {}", cgroup.name), &mut workloads);
    assert_only(&sandbox, &recording, &workloads[0]);
}

#[test]
fn the_kernel_is_mapped_so_that_its_symbols_resolve() {
    let sandbox = sandbox!();
    let recording = sandbox.record("-e page-faults:k -c 1 -- faults 1 1");
    let kallsyms = fs::read_to_string("/proc/kallsyms").unwrap();
    let anchor = if kallsyms.contains(" _text\n") { "_text" } else { "_stext" };
    assert!(recording.mapped_files().contains(&format!("[kernel.kallsyms]{anchor}")));
    let functions = sandbox.functions();
    assert!(!functions.is_empty());
    for (name, _) in functions {
        assert!(kallsyms.contains(&format!(" {name}\n")), "{name} is not a kernel symbol");
    }
}

#[test]
fn the_kernel_modules_are_mapped() {
    let modules = fs::read_to_string("/proc/modules").unwrap_or_default();
    if modules.is_empty() {
        return host::not_applicable("needs a kernel with modules, as in `cargo xtask vm`");
    }
    let sandbox = sandbox!();
    let files = sandbox.record("-e page-faults -- true").mapped_files();
    for module in modules.lines().filter_map(|line| line.split(' ').next()) {
        let names_it = |file: &String| {
            *file == format!("[{module}]")
                || file.replace('-', "_").contains(&format!("/{module}.ko"))
        };
        assert!(files.iter().any(names_it), "{module} is not among {files:?}");
    }
}
