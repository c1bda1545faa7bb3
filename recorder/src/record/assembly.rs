//! Builds the parts that a plan calls for between the kernel's events and the file.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::stage::{Stage, StagePlan};
use super::writer::Pipeline;
use crate::bpf::KernelFilter;
use crate::format::Header;
use crate::host::kernel_types::KernelTypes;
use crate::output::{Destination, FileSink, Flight, Parts, Series, Sink};
use crate::perf::rings::Rings;
use crate::plan::Delivery;
use crate::plan::options::{Options, Overwrite};
use crate::plan::{Plan, PlannedEvent};

pub fn load_filters(plan: &Plan) -> Result<Vec<Option<KernelFilter>>> {
    let types = KernelTypes::default();
    let load = |event: &PlannedEvent| {
        let is_filtered = event.filter.as_ref().is_some_and(|placement| placement.uses_ebpf());
        (is_filtered || event.delivery == Delivery::Aggregated)
            .then(|| KernelFilter::load(event, &types))
            .transpose()
    };
    plan.events.iter().map(load).collect()
}

/// `None` if there is nothing for a stage to do.
pub fn stage_plan(
    plan: &Plan,
    filters: &mut [Option<KernelFilter>],
    options: &Options,
) -> Option<StagePlan> {
    let sampling = &options.sampling;
    let publishers = filters
        .iter_mut()
        .enumerate()
        .filter_map(|(event, filter)| Some((event, filter.as_mut()?.publisher.take()?)));
    let unwound_attr = |event: &PlannedEvent| {
        Some(event.file_attr(sampling)).filter(|attr| *attr != event.ring_attr())
    };
    let stage = StagePlan {
        filters: plan
            .events
            .iter()
            .map(|event| event.filter.as_ref()?.in_userspace.clone())
            .collect(),
        publishers: publishers.collect(),
        cpus: plan.online.index_bound(),
        unwound_attrs: plan.events.iter().map(unwound_attr).collect(),
        lateness: sampling
            .aggregate
            .map(|interval| interval + Duration::from_secs(1))
            .unwrap_or_default(),
    };
    // Files that start midway need the records in order, to know the state at that point.
    (options.retention.cuts()
        || stage.filters.iter().any(Option::is_some)
        || stage.unwound_attrs.iter().any(Option::is_some))
    .then_some(stage)
}

pub fn start_pipeline(
    options: &Options,
    plan: &Plan,
    rings: &Rings,
    file: Destination,
    header: Header,
    stage: Option<StagePlan>,
) -> Result<Pipeline> {
    let events = header.events.with_attrs(plan.events.iter().map(PlannedEvent::ring_attr))?;
    let in_rings = Header { events, features: header.features.clone() };
    let (path, retention) = (options.output.clone(), options.retention);
    ensure!(
        !retention.cuts() || matches!(file, Destination::File(_)),
        "--switch-output and --overwrite make several files; give -o a file name"
    );
    let series =
        Series::new(path.clone(), header.clone(), options.compression, retention.max_files);
    let first = Box::new(FileSink::new(path, file, header, options.compression)?);
    let ring_bytes = rings.sample_bytes();
    Pipeline::start(move || {
        let sink: Box<dyn Sink> = match retention.overwrite {
            Some(Overwrite::Bytes(bytes)) => Box::new(Flight::new(first, series, bytes)),
            Some(Overwrite::LikeRings) => Box::new(Flight::new(first, series, ring_bytes)),
            None if retention.switch.is_some() => Box::new(Parts::new(first, series)),
            None => first,
        };
        match stage {
            Some(plan) => Box::new(Stage::new(plan, in_rings, sink)),
            None => sink,
        }
    })
}
