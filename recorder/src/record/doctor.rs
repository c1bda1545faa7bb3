//! Finds out what works for this user on this machine, by trying it.

use anyhow::{Result, ensure};

use super::session::Session;
use crate::format::Tid;
use crate::format::attr::SampleType;
use crate::host::running_kernel;
use crate::perf::PROBES;
use crate::plan::Plan;
use crate::plan::options::{CallGraph, EventChoice, Options, Tasks};

pub struct Finding {
    pub ability: &'static str,
    /// The error names the cause and the remedy.
    pub outcome: Result<()>,
}

/// Sets a recording of the recorder itself up, and takes it down again without sampling.
fn try_recording(
    event: &str,
    filter: Option<&str>,
    adjust: impl FnOnce(&mut Options),
) -> Result<Session> {
    let mut options = Options::default();
    options.events.push(EventChoice {
        text: Some(event.into()),
        filters: filter.into_iter().map(Into::into).collect(),
    });
    options.target.tasks =
        Tasks::Running { processes: Vec::new(), threads: vec![Tid(std::process::id() as i32)] };
    adjust(&mut options);
    Ok(Session::open(&options, Plan::new(&options, PROBES)?, None)?.0)
}

fn works(event: &str, filter: Option<&str>, adjust: impl FnOnce(&mut Options)) -> Result<()> {
    try_recording(event, filter, adjust).map(drop)
}

fn decides_code_in_kernel() -> Result<()> {
    let session = try_recording("cpu-clock:u", Some("dso == none"), |_| {})?;
    let sees_mappings = session.filters.iter().flatten().all(|filter| filter.sees_mappings);
    ensure!(
        sees_mappings,
        "they work, but in userspace; the kernel needs BTF, and fexit or the mmap_lock tracepoints"
    );
    Ok(())
}

fn copies_stacks() -> Result<()> {
    let session = try_recording("cpu-clock:u", None, |options| {
        options.sampling.fields = SampleType::CALLCHAIN;
        options.sampling.call_graph = Some(CallGraph::Whole);
    })?;
    ensure!(
        session.filters.iter().any(Option::is_some),
        "--call-graph dwarf works, but cuts deep stacks; it needs CAP_BPF, CAP_PERFMON and the kernel's BTF"
    );
    Ok(())
}

fn sees_kernel_symbols() -> Result<()> {
    ensure!(
        running_kernel::text_anchor().is_some(),
        "/proc/kallsyms hides its addresses\n  run it with sudo, or: sudo sysctl kernel.kptr_restrict=0 kernel.perf_event_paranoid=1"
    );
    Ok(())
}

/// The first finding is whether anything can be recorded at all.
pub fn examine() -> Vec<Finding> {
    let plain = |event, filter| works(event, filter, |_| {});
    let findings = [
        ("record your own commands", plain("cpu-clock:u", None)),
        ("sample the kernel", plain("cpu-clock:k", None)),
        ("name kernel functions", sees_kernel_symbols()),
        (
            "record whole CPUs (-a, -C, -G)",
            works("cpu-clock:u", None, |options| options.target.tasks = Tasks::All),
        ),
        ("sample hardware counters", plain("cycles:u", None)),
        ("record tracepoints", plain("sched:sched_switch", None)),
        ("filter in the kernel", plain("cpu-clock:u", Some("addr > 0"))),
        ("filter by time, id, weight, mem_* and page size", plain("cpu-clock:u", Some("time > 0"))),
        ("filter by dso, sym and stack in the kernel", decides_code_in_kernel()),
        ("copy whole stacks", copies_stacks()),
        ("filter by cgroup", plain("cpu-clock:u", Some("cgroup under /"))),
        (
            "aggregate in the kernel",
            works("cpu-clock:u", None, |options| {
                options.sampling.fields = SampleType::CALLCHAIN;
                options.sampling.aggregate = Some(std::time::Duration::from_secs(1));
            }),
        ),
    ];
    findings.into_iter().map(|(ability, outcome)| Finding { ability, outcome }).collect()
}
