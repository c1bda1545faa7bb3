//! What the pipeline at the far end of a session's queue is made from.

use std::sync::mpsc::Sender;

use anyhow::Result;

use super::Session;
use crate::bpf::NameTables;
use crate::format::{Header, Pid};
use crate::pipeline::Pass;
use crate::plan::options::{CallChoice, Options};
use crate::plan::{PlannedEvent, Role};
use crate::queue::Jobs;
use crate::record::interpreters::InterpreterRegistry;
use crate::record::jit::JitSetup;
use crate::record::processor::ProcessorConfig;
use crate::record::second_pass;

/// The rest of a sample's way stays on one thread, so more than a few unwinders gain nothing.
const MAX_UNWINDERS: usize = 8;

/// The ends of a session's channels that belong to the pipeline.
pub struct Links {
    pub jobs: Jobs,
    /// See [`ProcessorConfig::tables`].
    pub tables: Vec<(usize, NameTables)>,
    /// Takes the processes that should be read from /proc.
    pub questions: Sender<Pid>,
}

impl Session {
    pub fn processor_config(
        &self,
        options: &Options,
        tables: Vec<(usize, NameTables)>,
        questions: Sender<Pid>,
        jit: Option<JitSetup>,
    ) -> Result<ProcessorConfig> {
        let (plan, policy) = (&self.plan, &self.policy);
        let events =
            self.header.events.with_attrs(plan.events.iter().map(PlannedEvent::ring_attr))?;
        let cpus = || std::thread::available_parallelism().map_or(1, usize::from);
        let interpreters = options.sampling.interpreters.then(|| {
            let tables = self.filters.iter().flatten().filter_map(|it| it.interpreters.clone());
            let mut sampled = plan.events.iter().filter(|event| event.role == Role::Samples);
            InterpreterRegistry::new(
                tables.collect(),
                sampled.all(PlannedEvent::reads_interpreters),
            )
        });
        Ok(ProcessorConfig {
            header: Header { events, features: self.header.features.clone() },
            clock: self.clock,
            filters: plan.userspace_filters(),
            undecided: options.undecided,
            pass: if policy.has_second_pass { Pass::First(second_pass::CAUSE) } else { Pass::Only },
            tables,
            questions,
            pinning: policy.pinning,
            sweeps_rarely: policy.sweeps_rarely,
            binary_budget: policy.binary_budget,
            unwinders: if policy.unwinds { cpus().min(MAX_UNWINDERS) } else { 1 },
            call_threshold_ns: options.calls.as_ref().and_then(CallChoice::gate_threshold_ns),
            jit,
            interpreters,
            first_volume: 0,
        })
    }
}
