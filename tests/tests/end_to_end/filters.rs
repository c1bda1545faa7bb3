//! Filters with a known answer.

use recorder_tests::cgroup::Cgroup;
use recorder_tests::faults::{Gated, KEEP_WANTED, WANTED, sorted_addresses, wanted_addresses};
use recorder_tests::perf_data::field;
use recorder_tests::sandbox::{GROUP, USER};
use recorder_tests::{host, sandbox};

use crate::refusals::assert_refused;

const IN_WANTED: &str = "addr >= 0x200000000000, addr < 0x300000000000";

#[test]
fn a_filter_of_256_tests_is_exact() {
    let sandbox = sandbox!(Paired);
    let pages = wanted_addresses(0..1, 512);
    let even: Vec<_> = pages.iter().copied().step_by(2).collect();
    let any_of: Vec<_> = even.iter().map(|page| format!("addr == {page:#x}")).collect();
    let none_of: Vec<_> = even[..254].iter().map(|page| format!("addr != {page:#x}")).collect();
    let pairs: Vec<_> = any_of[..128].iter().map(|test| format!("({test} && tid > 0)")).collect();
    let rest = pages.iter().copied().filter(|page| !even[..254].contains(page)).collect();
    let filters = [
        (any_of.join(" || "), even.clone()),
        (format!("{}, {IN_WANTED}", none_of.join(", ")), rest),
        (pairs.join(" || "), even[..128].to_vec()),
    ];
    for (filter, expected) in filters {
        let flags = format!("-e page-faults -c 1 --filter '{filter}'");
        let recording = sandbox.record(&format!("{flags} -- faults 512 9"));
        assert_eq!(sorted_addresses(&recording.samples), expected);
        sandbox.stats().only_event().assert_balanced();
    }
}

#[test]
fn each_term_switches_on_its_field_or_names_the_kernel_it_needs() {
    let sandbox = sandbox!(Paired);
    let weights = field::WEIGHT | field::WEIGHT_STRUCT;
    // Each filter holds for every fault. `true` marks those that need the kernel's prepared sample.
    let terms = [
        ("addr >= 0", field::ADDR, false),
        ("cpu < 65536", field::CPU, false),
        ("time > 0", field::TIME, true),
        ("id > 0", field::ID | field::IDENTIFIER, true),
        ("phys_addr != 1", field::PHYS_ADDR, true),
        ("txn == 0", field::TRANSACTION, true),
        ("weight == 0", weights, true),
        ("ins_lat == 0", field::WEIGHT_STRUCT, true),
        ("mem_lvl == na", field::DATA_SRC, true),
        ("code_pgsz != 1", field::CODE_PAGE_SIZE, true),
        ("data_pgsz != 1", field::DATA_PAGE_SIZE, true),
    ];
    for (test, field, prepared) in terms {
        let flags = format!("-e minor-faults:u -c 1 --filter '{test}'");
        if prepared && !host::kernel_is_at_least(6, 3) {
            assert_refused(&sandbox, "", &flags, &["6.3"]);
            continue;
        }
        assert!(sandbox.record(&format!("{flags} -- true")).events[0].has(field), "{test}");
        let event = sandbox.stats().only_event();
        assert!(event.kept > 0 && event.filtered == 0, "{event:?}");
    }
}

#[test]
fn testing_the_period_does_not_change_the_rate() {
    let sandbox = sandbox!(Paired);
    let filter = format!("period == 10, {IN_WANTED}");
    let recording =
        sandbox.record(&format!("-e page-faults -c 10 --filter '{filter}' -- faults 1000 0"));
    assert_eq!(recording.samples.len(), 100);
}

#[test]
fn a_filter_without_an_event_binds_to_the_default() {
    let sandbox = sandbox!(Paired);
    assert!(sandbox.record("--filter 'period == 0' -- spin 50").samples.is_empty());
    assert!(sandbox.stats().events.iter().any(|event| event.filtered > 0));
}

#[test]
fn repeated_filters_all_apply_to_every_event_of_a_list() {
    let sandbox = sandbox!(Paired);
    let filters = "--filter 'ADDR>=0x200000000000' --filter 'Addr<0x300000000000||addr==1'";
    let recording =
        sandbox.record(&format!("-e page-faults,minor-faults {filters} -c 1 -- faults 30 30"));
    for event in 0..2 {
        assert_eq!(sorted_addresses(recording.samples_of(event)), wanted_addresses(0..1, 30));
    }
}

#[test]
fn uid_and_gid_are_those_of_the_sampled_task() {
    let sandbox = sandbox!(Paired);
    let workload = format!("sh -c 'faults 10 0; {} faults 200 0'", sandbox.as_user(&[]));
    let tests = [
        (format!("uid == {USER}"), 200),
        (format!("gid == {GROUP}"), 200),
        (format!("uid == {GROUP} || gid == {USER}"), 0),
        ("uid == 0, gid < 1".to_owned(), 10),
    ];
    for (test, kept) in tests {
        let recording = sandbox.record(&format!("{KEEP_WANTED} --filter '{test}' -- {workload}"));
        assert_eq!(recording.samples.len(), kept, "{test}");
    }
}

#[test]
fn a_cgroup_is_matched_by_its_path() {
    let sandbox = sandbox!(Paired);
    let Some(cgroup) = Cgroup::create("filter") else { return };
    for (operator, kept) in [("==", 10), ("!=", 200)] {
        let mut workloads =
            ["faults -g 10 0", "faults -g 200 0"].map(|line| Gated::new(sandbox.spawn(line)));
        let [inside, outside] = workloads.each_ref().map(|workload| workload.tids[0]);
        cgroup.add(inside);
        let filter = format!("--filter 'cgroup {operator} /{}'", cgroup.name);
        let recorder = sandbox.attach(&format!("{KEEP_WANTED} {filter} -p {inside},{outside}"));
        workloads.iter_mut().for_each(Gated::work);
        recorder.finish().succeeds();
        let samples = sandbox.recording().samples;
        assert_eq!(samples.len(), kept, "{filter}");
        assert!(samples.iter().all(|sample| (sample.cgroup == cgroup.id()) == (operator == "==")));
    }
}

#[test]
fn pids_are_those_of_the_recorders_namespace() {
    let sandbox = sandbox!(Paired);
    // Only in a new namespace are the workload's ids this small.
    let flags = format!("{KEEP_WANTED} --filter 'pid < 20, tid < 20'");
    let line =
        format!("unshare --pid --fork --mount-proc recorder record {flags} -- faults -t 1 40 0");
    sandbox.run(&line).succeeds();
    assert_eq!(sorted_addresses(&sandbox.recording().samples), wanted_addresses(0..2, 40));
}

#[test]
fn very_verbose_names_the_clause_behind_each_drop() {
    let sandbox = sandbox!(Paired);
    let clause = format!("addr != {:#x}", WANTED.start);
    let reasons = |verbosity: &str| -> Vec<String> {
        let flags = format!("{verbosity} -e page-faults -c 1 --filter 'tid > 0, {clause}'");
        let outcome = sandbox.run(&format!("recorder record {flags} -- faults 3 0")).succeeds();
        let address = format!("addr {:#x}", WANTED.start);
        outcome.stderr.lines().filter(|line| line.contains(&address)).map(str::to_owned).collect()
    };
    assert_eq!(reasons("-v"), [""; 0]);
    let reasons = reasons("-vv");
    let [reason] = &reasons[..] else { panic!("{reasons:?}") };
    assert!(reason.contains(&clause) && !reason.contains("tid > 0"), "{reason}");
}
