//! Builds the header of a recording: its events, and a description of the host.

use anyhow::Result;

use crate::format::Header;
use crate::format::events::Event;
use crate::format::features::{CpuCount, Feature, Features};
use crate::host::clock::Clock;
use crate::host::cpus::{self, CpuList};
use crate::perf::counters::Counters;
use crate::plan::Plan;
use crate::plan::events::Tracefs;
use crate::plan::options::Sampling;

/// pprof's converter counts LOST_SAMPLES only if this text starts with a perf version of 6.1 or
/// later.
const VERSION: &str = concat!("6.12 format, recorder ", env!("CARGO_PKG_VERSION"));

pub fn header(plan: &Plan, counters: &Counters, sampling: &Sampling) -> Result<Header> {
    let mut header = Header { features: features(plan, sampling.clock)?, ..Header::default() };
    header.labels.extend(plan.labels.iter().flat_map(|it| it.declared.clone()));
    let tracepoints: Vec<_> =
        plan.events.iter().filter_map(|event| event.spec.tracepoint.as_ref()).collect();
    if !tracepoints.is_empty() {
        header
            .features
            .opaque
            .insert(Feature::TRACING_DATA, Tracefs::open()?.tracing_data(&tracepoints)?);
    }
    for (index, event) in plan.events.iter().enumerate() {
        let members = plan.events.iter().filter(|other| other.leader == Some(index)).count() as u32;
        let group_size = if members > 0 { members + 1 } else { 0 };
        header.events.push(Event {
            attr: event.file_attr(sampling),
            name: event.spec.name.clone(),
            ids: counters.ids(index),
            group_size,
        })?;
    }
    Ok(header)
}

fn features(plan: &Plan, clock: Clock) -> Result<Features> {
    let names = rustix::system::uname();
    let system = rustix::system::sysinfo();
    let of_uname = [
        (Feature::HOSTNAME, names.nodename()),
        (Feature::OS_RELEASE, names.release()),
        (Feature::ARCH, names.machine()),
    ];
    let texts =
        of_uname.into_iter().map(|(feature, text)| (feature, text.to_string_lossy().into_owned()));
    let texts = texts
        .chain([(Feature::VERSION, VERSION.into())])
        .chain(cpus::property("model name").map(|model| (Feature::CPU_DESCRIPTION, model)));
    let mut features = Features {
        texts: texts.collect(),
        cpu_count: Some(CpuCount {
            available: CpuList::possible()?.index_bound(),
            online: plan.online.len() as u32,
        }),
        memory_kib: Some(system.totalram * u64::from(system.mem_unit) / 1024),
        command_line: std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect(),
        ..Features::default()
    };
    features.set_clock_reference(clock.0, Clock::REALTIME.now_ns(), clock.now_ns());
    Ok(features)
}
