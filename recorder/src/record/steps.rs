//! What a live recording does with each record once it is in order, around the pipeline: it finishes
//! labels, applies the gate of `--calls` and changes of the filter, and keeps the kernel's name tables
//! current.

use std::collections::VecDeque;
use std::path::Path;

use anyhow::Result;
use bytes::BytesMut;

use super::calls::CallFilter;
use super::cgroups::CgroupFinder;
use super::labels::LabelFinisher;
use crate::bpf::NameTables;
use crate::format::attr::SampleType;
use crate::format::record::{Kind, Record};
use crate::format::sample::Sample;
use crate::format::side_band::Encoder;
use crate::format::{Header, Visitor};
use crate::pipeline::filter::{Filters, Verdict};
use crate::pipeline::{Consumer, Pipeline};
use crate::queue::FilterUpdate;
use crate::symbols::startup;

pub struct Steps<C> {
    pub calls: Option<CallFilter>,
    pub labels: Option<Box<LabelFinisher>>,
    pub pipeline: Pipeline<C>,
    pub tables: Vec<(usize, NameTables)>,
    pub cgroups: Option<CgroupFinder>,
    /// The filter updates that have not taken effect yet, in order.
    pub filter_updates: VecDeque<FilterUpdate>,
}

impl<C: Consumer> Steps<C> {
    #[inline(always)]
    pub fn verdict_of_call(&self, sample: &Sample) -> Verdict {
        self.calls.as_ref().map_or(Verdict::Keep, |calls| calls.verdict(sample))
    }

    /// Until all of a process's binaries are read, the kernel can drop nothing by a `stack` term. So
    /// those of a command are read before it starts.
    pub fn read_binaries_of(&mut self, program: &Path) {
        let Pipeline { machine, filter, .. } = &mut self.pipeline;
        for (event, _) in &self.tables {
            let evaluator = filter.filters.evaluator_of(*event);
            let Some(evaluator) = evaluator.filter(|it| it.tests_stacks()) else { continue };
            for description in startup::descriptions_of(program) {
                let dso = machine.expect(description);
                evaluator.binary_facts(&machine.symbols, dso, || {});
            }
        }
    }

    /// Tells the kernel what the filters have learnt from the records up to `complete`, which is by the
    /// monotonic clock.
    pub fn publish_tables(&mut self, complete: u64) {
        let Pipeline { machine, filter, .. } = &mut self.pipeline;
        for (event, tables) in &mut self.tables {
            if let Some(evaluator) = filter.filters.evaluator_of(*event) {
                tables.publish(machine, evaluator, complete);
            }
        }
    }

    /// Applies the filter updates that take effect up to `time`.
    #[cold]
    pub fn refilter_up_to(&mut self, time: u64) {
        let updates = &mut self.filter_updates;
        while let Some(next) = updates.front().filter(|next| next.untested.start <= time) {
            self.pipeline.filter.set_untested(next.untested.clone());
            let Some(due) = updates.pop_front_if(|next| next.time <= time) else { return };
            self.pipeline.filter.replace_filters(Filters::for_each_event(due.filters), due.time);
            for (_, tables) in &mut self.tables {
                tables.start_over_for(due.version);
            }
        }
    }

    /// See [`LabelFinisher::take_held`].
    pub fn pass_on_held_notes(&mut self, header: &Header) -> Result<()> {
        let held = self.labels.as_mut().map(|labels| labels.take_held()).unwrap_or_default();
        Record::all(&held).try_for_each(|record| self.pass_on(header, record))
    }

    fn pass_on(&mut self, header: &Header, record: Record) -> Result<()> {
        let record = match &mut self.labels {
            Some(labels) => labels.finish_note(&mut self.pipeline.machine, record),
            None => record,
        };
        self.pipeline.record(header, record)
    }

    /// Looks up the path of an unknown cgroup, and gives the pipeline a CGROUP record for it. The
    /// kernel writes such a record only when a recorded task creates the cgroup.
    fn resolve_cgroup(&mut self, header: &Header, id: u64, time: u64) -> Result<()> {
        if self.pipeline.machine.cgroups.path(id).is_none()
            && let Some(path) = self.cgroups.as_mut().and_then(|finder| finder.find(id, time))
        {
            let mut out = BytesMut::new();
            let event = &header.events[0];
            Encoder { out: &mut out, attr: &event.attr, trailer: event.trailer(time) }
                .cgroup(id, path);
            Record::all(&out).try_for_each(|record| self.pipeline.record(header, record))?;
        }
        Ok(())
    }

    /// Prepares for filtering a sample: resolves its cgroup, adds its thread and cgroup to the
    /// kernel's name tables, and asks for its process to be read from /proc if that is stale.
    #[inline(never)]
    fn prepare_for(&mut self, header: &Header, sample: &Sample) -> Result<()> {
        let has_cgroup = sample.attr.samples(SampleType::CGROUP);
        let cgroup = if has_cgroup { sample.details().map(|details| details.cgroup) } else { None };
        if let Some(id) = cgroup {
            self.resolve_cgroup(header, id, sample.time)?;
        }
        let Pipeline { machine, filter, .. } = &mut self.pipeline;
        if let Some((_, tables)) = self.tables.iter_mut().find(|(event, _)| *event == sample.event)
            && let Some(evaluator) = filter.filters.evaluator_of(sample.event)
        {
            let thread = machine.view(sample.pid, sample.tid);
            tables.add_thread(&thread, evaluator);
            evaluator.kernel_knew_cgroup =
                cgroup.is_some_and(|id| tables.add_cgroup(id, sample.time, machine, evaluator));
        }
        if machine.has_had_losses() && machine.view(sample.pid, sample.tid).is_stale() {
            machine.request_description(sample.pid, sample.time);
        }
        Ok(())
    }
}

impl<C: Consumer> Visitor for Steps<C> {
    #[inline(always)]
    fn sample(&mut self, header: &Header, sample: &Sample) -> Result<()> {
        if !self.filter_updates.is_empty() {
            self.refilter_up_to(sample.time);
        }
        let needs_preparing = !self.tables.is_empty()
            || sample.attr.samples(SampleType::CGROUP)
            || self.pipeline.machine.has_had_losses();
        // A sample that the kernel merged arrives late, and the kernel has already decided it.
        if needs_preparing && sample.merged == 0 {
            self.prepare_for(header, sample)?;
        }
        // A source marks the samples that it could not decide itself.
        let of_source = sample.marks.undecided.map_or(Verdict::Keep, Verdict::Undecided);
        let verdict = of_source.and(self.verdict_of_call(sample));
        match self.labels.as_mut().filter(|_| verdict != Verdict::Drop) {
            Some(labels) => {
                let sample = labels.finish_sample(&mut self.pipeline.machine, sample);
                self.pipeline.process(header, &sample, verdict)
            }
            None => self.pipeline.process(header, sample, verdict),
        }
    }

    fn record(&mut self, header: &Header, record: Record) -> Result<()> {
        let is_kernel_cgroup_record =
            record.kind() == Kind::CGROUP && header.events.time_of(record).is_some();
        if is_kernel_cgroup_record && self.cgroups.as_ref().is_some_and(|it| !it.sees_root) {
            // Its path is relative to the real root cgroup, and not to the root that we see.
            return Ok(());
        }
        for (_, tables) in &mut self.tables {
            tables.withdraw_outdated(record);
        }
        if self.labels.as_mut().is_some_and(|labels| labels.hold(record)) {
            return Ok(());
        }
        self.pass_on(header, record)
    }
}
