//! `recorder doctor`: finds out which features work for this user on this host, by trying each one.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::live::Live;
use super::start::Planned;
use crate::format::attr::{SampleType, UserStack};
use crate::format::event_name::WAITS;
use crate::format::sample::Sample;
use crate::format::{Header, Tid};
use crate::host::privileges::{remedy, sudo};
use crate::host::running_kernel;
use crate::machine::Machine;
use crate::perf::HostCapabilities;
use crate::pipeline::Consumer;
use crate::plan::Purpose;
use crate::plan::capabilities::Capabilities;
use crate::plan::options::{CallGraph, EventChoice, Options, Tasks};
use crate::source;

/// How long to wait for a sample. It must be enough for the slowest hosts.
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Finding {
    pub ability: &'static str,
    /// The error names the cause and the remedy.
    pub outcome: Result<()>,
}

/// The options for a trial recording of the calling thread.
fn trial(event: &str, filter: Option<&str>) -> Options {
    let mut options = Options { purpose: Purpose::Trial, ..Options::default() };
    let filters = filter.into_iter().map(Into::into).collect();
    options.events.push(EventChoice { text: Some(event.into()), filters, is_wall: false });
    let own = Tid(rustix::thread::gettid().as_raw_nonzero().get());
    options.target.tasks = Tasks::Running { processes: Vec::new(), threads: vec![own] };
    options
}

fn with_stacks(mut options: Options, call_graph: CallGraph) -> Options {
    options.sampling.fields = SampleType::CALLCHAIN;
    options.sampling.call_graph = Some(call_graph);
    options
}

/// A consumer that notes whether a sample with at least `frames` frames has arrived.
struct Expectation {
    frames: usize,
    is_met: bool,
}

impl Consumer for Expectation {
    fn wants_stacks(&self, _event: usize) -> bool {
        true
    }

    fn sample(&mut self, _: &Header, _: &mut Machine, sample: &Sample) -> Result<()> {
        self.is_met |= sample.frames().count() >= self.frames;
        Ok(())
    }
}

/// Records while the calling thread alternately spins and sleeps, until a sample has passed through
/// the whole pipeline.
fn takes_samples(options: &Options) -> Result<()> {
    let frames = match options.sampling.call_graph {
        None => 0,
        // The recorder has no frame pointers.
        Some(CallGraph::FramePointers) => 1,
        Some(_) => 3,
    };
    let mut live = Live::start(options, Expectation { frames, is_met: false })?;
    let began = Instant::now();
    while !live.view.processor.pipeline().consumer.is_met {
        ensure!(began.elapsed() < SAMPLE_TIMEOUT, "the kernel accepts it, but no such sample came");
        let turn = Instant::now();
        while turn.elapsed() < Duration::from_millis(2) {
            std::hint::black_box(rustix::process::getpid());
        }
        std::thread::sleep(Duration::from_micros(100));
        live.collect()?;
    }
    Ok(())
}

fn decides_code_in_kernel() -> Result<()> {
    let options = trial("cpu-clock:u", Some("dso != none"));
    ensure!(
        Planned::new(&options)?.dry_run().1?.iter().flatten().all(|filter| filter.sees_mappings),
        "they work, but in userspace; the kernel needs BTF, and fexit, kprobes or Linux 6.4"
    );
    takes_samples(&options)
}

fn decides_new_processes_in_kernel() -> Result<()> {
    let filters = Planned::new(&trial("cpu-clock:u", Some("dso != none")))?.dry_run().1?;
    let knows_files = filters.iter().flatten().all(|filter| filter.knows_files);
    ensure!(knows_files, "it works, but in userspace; it needs Linux 5.17 with BTF");
    Ok(())
}

fn copies_stacks() -> Result<()> {
    let options = with_stacks(trial("cpu-clock:u", None), CallGraph::Whole);
    let (plan, outcome) = Planned::new(&options)?.dry_run();
    outcome?;
    ensure!(
        plan.events[0].user_stack == UserStack::Copied,
        "--call-graph dwarf works, but cuts deep stacks; it needs CAP_BPF, CAP_PERFMON and the kernel's BTF"
    );
    takes_samples(&options)
}

fn decides_waits_first() -> Result<()> {
    let options = trial(WAITS, Some("wait > 0"));
    let (plan, outcome) = Planned::new(&options)?.dry_run();
    outcome?;
    ensure!(
        plan.events[0].fallback.is_none(),
        "the filter works, but in userspace; the kernel needs kprobes or Linux 6.16"
    );
    takes_samples(&options)
}

fn records_build_ids() -> Result<()> {
    let host: &dyn Capabilities = &HostCapabilities::default();
    ensure!(
        host.mappings_have_build_ids(),
        "names are recorded all the same, but debug files are found only beside their binaries; it needs Linux 5.12"
    );
    Ok(())
}

fn sees_kernel_symbols() -> Result<()> {
    ensure!(
        running_kernel::text_anchor().is_some(),
        "/proc/kallsyms hides its addresses\n  {}; or: {}sysctl kernel.kptr_restrict=0 kernel.perf_event_paranoid=1",
        remedy("CAP_SYSLOG"),
        sudo()
    );
    Ok(())
}

/// Tries every feature. The first finding says whether anything can be recorded at all.
pub fn examine() -> Vec<Finding> {
    let plain = |event, filter| takes_samples(&trial(event, filter));
    let own = || trial("cpu-clock:u", None);
    let mut everything = own();
    everything.target.tasks = Tasks::All;
    let mut aggregated = with_stacks(own(), CallGraph::FramePointers);
    aggregated.sampling.aggregate = Some(Duration::from_secs(1));
    let findings = [
        ("record your own commands", plain("cpu-clock:u", None)),
        ("record stacks (-g)", takes_samples(&with_stacks(own(), CallGraph::FramePointers))),
        (
            "unwind stacks (--call-graph dwarf)",
            takes_samples(&with_stacks(own(), CallGraph::Dump(8192))),
        ),
        ("record build ids", records_build_ids()),
        ("sample the kernel", plain("cpu-clock:k", None)),
        ("name kernel functions", sees_kernel_symbols()),
        ("record whole CPUs (-a, -C, -G)", takes_samples(&everything)),
        ("sample hardware counters", plain("cycles:u", None)),
        ("record tracepoints", plain("sched:sched_switch", None)),
        ("filter in the kernel", plain("cpu-clock:u", Some("ip > 0"))),
        ("filter by time, id, weight, mem_* and page size", plain("cpu-clock:u", Some("time > 0"))),
        ("filter by dso, sym and stack in the kernel", decides_code_in_kernel()),
        (
            "filter short-lived processes by dso and sym in the kernel",
            decides_new_processes_in_kernel(),
        ),
        ("copy whole stacks", copies_stacks()),
        ("filter by cgroup", plain("cpu-clock:u", Some("cgroup under /"))),
        ("aggregate in the kernel", takes_samples(&aggregated)),
        ("record waits (--off-cpu, --wall)", plain(WAITS, None)),
        ("filter waits before their stacks are taken", decides_waits_first()),
        ("probe programs (--calls, --heap, sdt_)", source::try_probe(&HostCapabilities::default())),
    ];
    findings.into_iter().map(|(ability, outcome)| Finding { ability, outcome }).collect()
}
