//! Which tests run in which guest.

use anyhow::{Result, ensure};

use super::Args;
use super::Guest::{self, Arm64, Debian, V5_10, V6_1, V6_12};

const ALL: &[Guest] = &[V5_10, V6_1, V6_12, Arm64];

/// The default selection: the tests that depend most on the kernel. Each entry is a substring of
/// test names, and the guests that run those tests even under `--quick`.
const DEFAULT_TESTS: &[(&str, &[Guest])] = &[
    ("accounting::exactly_the_wanted_faults_are_kept", ALL),
    ("accounting::overflow_", &[V5_10]),
    ("calls::budget::probes_that_stall", &[V5_10, V6_12]),
    ("calls::endings::a_call_ends", &[]),
    ("calls::endings::an_open_call", &[]),
    ("calls::endings::recursion", &[]),
    ("calls::events::the_kernel_filters", &[V5_10, V6_12]),
    ("calls::exactness::between_two", &[]),
    ("calls::exactness::in_c_as", ALL),
    ("calls::harmlessness::only_the_target", &[]),
    ("calls::late::a_call_that_is_running", ALL),
    ("calls::late::a_child_has", &[V5_10]),
    ("calls::late::of_threads_that", &[]),
    ("calls::sites::functions_of_each_shape", &[V5_10, V6_1, Arm64]),
    ("events_on::on_cpus_the_file", &[V5_10, V6_1, V6_12]),
    ("filters::a_filter_of_256_tests", &[V5_10]),
    ("filters::each_term_", &[V6_1, V6_12]),
    ("heap::answers::every_block", &[V5_10, Arm64]),
    ("heap::answers::in_a_library", &[Arm64]),
    ("heap::answers::the_kernel_filters", &[]),
    ("heap::running::a_process_in_a_container", &[]),
    ("heap::running::anyones_sampler", &[]),
    ("heap::running::one_that_preloads", &[]),
    ("heap::running::without_a_sampler", &[V5_10, Arm64]),
    ("hosts::files::", &[V6_1]),
    ("hosts::ordinary::stacks_", &[]),
    ("hosts::threads::a_crowd_", &[V5_10]),
    ("labels::arguments::", &[]),
    ("labels::arguments::the_arguments_of_a_call", &[V5_10]),
    ("labels::filters::the_kernel_drops", &[]),
    ("labels::objects::", &[]),
    ("labels::objects::each_wait", &[V6_1]),
    ("labels::variables::each_form", &[V5_10, Arm64]),
    ("names::exactness::a_filter_of_256_names", &[]),
    ("names::exactness::each_kind_of_name", &[V5_10]),
    ("names::tracepoints::text_fields_", &[V5_10]),
    ("privileges::a_filter_needs_both", &[V5_10]),
    ("runtimes::java::methods_get", &[]),
    ("runtimes::php::functions_get", &[]),
    ("runtimes::ruby::methods_get", &[Arm64]),
    ("runtimes::python::threads_get", &[V5_10, V6_1, Arm64]),
    ("safety::changes::a_threshold", &[V5_10]),
    ("safety::changes::through_a_hundred", &[V5_10, V6_1]),
    ("safety::control::only_what_happens", &[]),
    ("safety::deaths::no_ebpf_program", &[V6_1]),
    ("safety::doctor::it_tells_root", &[V5_10]),
    ("safety::flight::samples_that_the_filter", &[]),
    ("safety::machine::", &[V6_12]),
    ("safety::parts::only_the_latest", &[]),
    ("safety::privilege::the_workload_gets_no", &[]),
    ("serve::users::without_a_token", &[V5_10]),
    ("stacks::aggregated::each_stack_", &[V5_10, V6_1]),
    ("stacks::relayed::they_equal_", ALL),
    ("stacks::whole::each_kind_", &[V5_10, V6_1]),
    ("stacks::whole::the_kernel_drops_", &[]),
    ("targets::a_cgroup_is_recorded", &[V6_1]),
    ("targets::a_process_is_recorded", &[]),
    ("targets::the_kernel_", &[V6_1]),
    ("thread_stacks::descendants", &[V5_10]),
    ("undecided::causes::a_binary_that", &[]),
    ("undecided::causes::a_cgroups_path", &[]),
    ("undecided::causes::a_stack_that", &[]),
    ("waits::exactness::a_thread_that_never", &[]),
    ("waits::exactness::each_function", ALL),
    ("waits::exactness::running_and_waiting", &[V6_1]),
    ("waits::filters::a_stack_term", &[]),
    ("waits::filters::short_waits", &[V5_10]),
    ("waits::outputs::merged_waits", &[]),
    ("waits::sampling::filtered_waits", &[V5_10]),
    ("waits::targets::each_target", &[]),
    ("waits::wakers::a_lock_names", &[V5_10, V6_12]),
];

/// Extra tests for the arm64 guest, the only one with hardware counters and a link register.
const ON_ARM64: &[&str] = &[
    "hosts::hardware::",
    "stacks::whole::a_negated_term",
    "stacks::whole::a_pointer_to_the_function",
];

/// The only tests that the `debian` guest runs, since it has none of the host's programs.
const ON_DEBIAN: &str = "installed::";

/// Returns the tests whose names contain the filter, or without one the guest's default selection.
pub fn select(tests: &[String], guest: Guest, args: &Args) -> Result<Vec<String>> {
    let usual = DEFAULT_TESTS.iter().filter(|(_, guests)| !args.quick || guests.contains(&guest));
    let own = if guest == Arm64 { ON_ARM64 } else { &[] };
    let wanted = match args.filter.as_deref() {
        Some(filter) => vec![filter],
        None if guest == Debian => vec![ON_DEBIAN],
        None => usual.map(|(part, _)| part).chain(own).copied().collect(),
    };
    for part in &wanted {
        ensure!(tests.iter().any(|test| test.contains(part)), "no test is named {part}");
    }
    let can_run = |test: &&String| guest != Debian || test.starts_with(ON_DEBIAN);
    let is_wanted = |test: &&String| wanted.iter().any(|part| test.contains(part));
    Ok(tests.iter().filter(can_run).filter(is_wanted).cloned().collect())
}
