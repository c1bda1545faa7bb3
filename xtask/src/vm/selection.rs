//! Which tests run in which guest.

use anyhow::{Result, ensure};

use super::Guest;

/// Emulation is slow, so by default only the tests that depend most on the kernel run.
const EVERYWHERE: &[&str] = &[
    "accounting::exactly_the_wanted_faults_are_kept",
    "accounting::overflow_",
    "filters::a_filter_of_256_tests",
    "filters::each_term_",
    "hosts::files::",
    "hosts::ordinary::stacks_",
    "hosts::threads::a_crowd_",
    "names::exactness::a_filter_of_256_names",
    "names::exactness::each_kind_of_name",
    "names::tracepoints::text_fields_",
    "privileges::a_filter_needs_both",
    "safety::control::only_what_happens",
    "safety::deaths::no_ebpf_program",
    "safety::doctor::it_tells_root",
    "safety::flight::samples_that_the_filter",
    "safety::machine::",
    "safety::parts::only_the_latest",
    "safety::privilege::the_workload_gets_no",
    "stacks::aggregated::each_stack_",
    "stacks::relayed::they_equal_",
    "stacks::whole::each_kind_",
    "stacks::whole::the_kernel_drops_",
    "targets::a_cgroup_is_recorded",
    "targets::a_process_is_recorded",
    "targets::the_kernel_",
    "undecided::causes::a_binary_that",
    "undecided::causes::a_cgroups_path",
    "undecided::causes::a_stack_that",
    "waits::exactness::a_thread_that_never",
    "waits::exactness::each_function",
    "waits::exactness::running_and_waiting",
    "waits::filters::a_stack_term",
    "waits::filters::short_waits",
    "waits::outputs::merged_waits",
    "waits::targets::each_target",
    "waits::wakers::a_lock_names",
];

/// This guest alone has hardware counters, and a link register.
const ON_ARM64: &[&str] = &["hosts::hardware::", "stacks::whole::a_negated_term"];

/// Of all `tests`, those whose names contain `filter`, or else the guest's usual ones.
pub fn select(tests: &[String], guest: Guest, filter: Option<&str>) -> Result<Vec<String>> {
    let own = if guest == Guest::Arm64 { ON_ARM64 } else { &[] };
    let wanted = filter.map_or([EVERYWHERE, own].concat(), |filter| vec![filter]);
    for part in &wanted {
        ensure!(tests.iter().any(|test| test.contains(part)), "no test is named {part}");
    }
    Ok(tests.iter().filter(|test| wanted.iter().any(|part| test.contains(part))).cloned().collect())
}
