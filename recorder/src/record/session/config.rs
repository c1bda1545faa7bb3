//! Builds the configuration of the pipeline that processes a session's records.

use std::sync::mpsc::Sender;

use anyhow::Result;

use super::Session;
use crate::bpf::NameTables;
use crate::format::{Header, Pid};
use crate::pipeline::Pass;
use crate::pipeline::heap::Follower;
use crate::plan::options::{Options, Tasks};
use crate::plan::{PlannedEvent, Role};
use crate::queue::Jobs;
use crate::record::calls::CallFilter;
use crate::record::interpreters::InterpreterRegistry;
use crate::record::jit::JitSetup;
use crate::record::labels::LabelFinisher;
use crate::record::processor::ProcessorConfig;
use crate::record::second_pass;
use crate::record::workload::Workload;

/// All other processing of a sample stays on one thread, so more unwinding threads gain nothing.
const MAX_UNWINDERS: usize = 8;

/// The pipeline's ends of a session's channels.
pub struct PipelineChannels {
    pub jobs: Jobs,
    /// See [`ProcessorConfig::tables`].
    pub tables: Vec<(usize, NameTables)>,
    /// Asks the session to read a process from /proc.
    pub describe_requests: Sender<Pid>,
}

impl Session {
    pub fn processor_config(
        &self,
        options: &Options,
        tables: Vec<(usize, NameTables)>,
        describe_requests: Sender<Pid>,
        command: Option<&Workload>,
        jit: Option<JitSetup>,
    ) -> Result<ProcessorConfig> {
        let plan = &self.plan;
        let policy = &self.policy;
        let events =
            self.header.events.with_attrs(plan.events.iter().map(PlannedEvent::ring_attr))?;
        let cpus = || std::thread::available_parallelism().map_or(1, usize::from);
        let interpreters = options.sampling.interpreters.then(|| {
            let tables = self.filters.iter().flatten().filter_map(|it| it.interpreters.clone());
            let mut sampled = plan
                .events
                .iter()
                .filter(|event| event.role == Role::Samples && event.companion_of.is_none());
            InterpreterRegistry::new(
                tables.collect(),
                sampled.all(PlannedEvent::reads_interpreters),
            )
        });
        Ok(ProcessorConfig {
            header: Header { events, ..self.header.clone() },
            clock: self.clock,
            filters: plan.userspace_filters(),
            undecided: options.undecided,
            pass: if policy.has_second_pass { Pass::First(second_pass::CAUSE) } else { Pass::Only },
            tables,
            program: command
                .filter(|_| matches!(options.target.tasks, Tasks::Command))
                .map(|it| it.program.clone()),
            describe_requests,
            pinning: policy.pinning,
            sweeps_rarely: policy.sweeps_rarely,
            binary_budget: policy.binary_budget,
            unwinders: if policy.unwinds { cpus().min(MAX_UNWINDERS) } else { 1 },
            calls: CallFilter::new(plan),
            labels: LabelFinisher::new(plan),
            heap: Follower::new(&self.header),
            jit,
            interpreters,
            first_volume: 0,
        })
    }
}
