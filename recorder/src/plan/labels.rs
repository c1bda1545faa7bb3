//! Plans `--label`. An event's eBPF program reads the labels, and relays them with each kept sample.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use recorder_common::labels::{MAX_LABELS, Origin};
use rustix::thread::CapabilitySet;

use super::options::Options;
use super::{Plan, PlannedEvent};
use crate::format::event_kind::EventKind;
use crate::format::labels::Declared;
use crate::host::privileges::has_capability;
use crate::label::Label;
use crate::label::arguments::recorded_field;

#[derive(Debug)]
pub struct LabelPlan {
    pub labels: Vec<Label>,
    pub declared: Vec<Declared>,
    /// How many subjects `--calls` has.
    pub subjects: usize,
    /// Set if the recorder may not read every process's memory. The eBPF programs could, so they read
    /// only the processes whose memory the kernel has let the recorder open.
    pub checks_access: bool,
}

impl LabelPlan {
    pub fn has(&self, origin: Origin) -> bool {
        self.labels.iter().any(|label| label.origin == origin)
    }

    /// Whether each process must be looked at before its labels can be read.
    pub fn needs_locations(&self) -> bool {
        self.checks_access || self.labels.iter().any(Label::needs_location)
    }
}

impl PlannedEvent {
    /// Whether its eBPF program reads labels. A tracepoint has none, and its labels are its fields.
    pub fn relays_labels(&self) -> bool {
        self.labels.is_some() && self.spec.tracepoint.is_none()
    }

    fn check_labels(&self, plan: &LabelPlan) -> Result<()> {
        let name = &self.spec.name;
        let Some(tracepoint) = &self.spec.tracepoint else {
            let Some(obstacle) = self.obstacle_to_relay() else { return Ok(()) };
            bail!(
                "{name} cannot have labels, since {obstacle}; choose another event, or drop --label"
            );
        };
        for label in &plan.labels {
            let field =
                label.form.as_ref().map(|form| recorded_field(form, tracepoint)).transpose();
            ensure!(
                field.with_context(|| format!("{label} on {name}"))?.flatten().is_some(),
                "{name} takes no eBPF program, so {label} can only be one of its fields, as argN or \
                 for text str(argN); --calls START..END allows any label"
            );
        }
        Ok(())
    }
}

impl Plan {
    pub(super) fn read_labels(&mut self, Options { labels, .. }: &Options) -> Result<()> {
        ensure!(
            labels.len() <= MAX_LABELS,
            "--label is given {} times, and the limit is {MAX_LABELS}; drop some",
            labels.len()
        );
        let declared = Vec::from_iter(labels.iter().map(|label| label.declared.clone()));
        for (index, label) in labels.iter().enumerate() {
            let is_taken = declared[..index].iter().any(|it| it.name == label.declared.name);
            ensure!(!is_taken, "{label} is given twice; drop or rename one");
        }
        self.labels = (!labels.is_empty()).then(|| {
            Arc::new(LabelPlan {
                labels: labels.clone(),
                declared,
                subjects: self.calls.as_ref().map_or(0, |calls| calls.subjects.len()),
                checks_access: !has_capability(CapabilitySet::SYS_PTRACE),
            })
        });
        Ok(())
    }

    /// Fails if an event cannot have labels, or a label could never have a value.
    pub(super) fn check_labels(&self) -> Result<()> {
        let Some(plan) = &self.labels else { return Ok(()) };
        self.events.iter().try_for_each(|event| event.check_labels(plan))?;
        let has = |kind| self.events.iter().any(|event| event.spec.attr.event_kind() == kind);
        let has_tracepoint = self.events.iter().any(|event| event.spec.tracepoint.is_some());
        if let Some(label) = plan.labels.iter().find(|label| label.origin == Origin::Argument) {
            ensure!(
                plan.subjects > 0 || has(EventKind::Probe) || has_tracepoint,
                "{label} starts from an argument, and nothing has any; add --calls, or a probe as -e"
            );
        }
        ensure!(
            !plan.has(Origin::Object) || has(EventKind::Wait) || plan.subjects > 0,
            "--label object is what a wait is on; add --wall or --off-cpu"
        );
        Ok(())
    }
}
