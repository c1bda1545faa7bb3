//! Probes: those that are events, and those that tell where calls begin and end.

use anyhow::{Context, Result, bail, ensure};
use recorder_common::calls::Following;
use recorder_common::field::Field;

use super::events::{Spec, Tracefs};
use super::options::{CallChoice, Level, Options, Rate};
use super::{Plan, PlannedEvent, Reach};
use crate::filter::Filter;
use crate::format::attr::{Attr, Flags, SampleType};
use crate::format::event_kind::EventKind;
use crate::host::clock::Clock;

/// Far longer than any name that is typed.
const MAX_NAME_BYTES: usize = 4096;

/// What a probe is put on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Point {
    /// Without a binary, in any that has it.
    Function {
        binary: Option<String>,
        name: String,
    },
    /// A USDT probe.
    Marker {
        provider: Option<String>,
        name: String,
    },
    Tracepoint {
        id: u64,
        name: String,
    },
}

impl std::fmt::Display for Point {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Function { name, .. } => write!(formatter, "function `{name}`"),
            Self::Marker { provider: None, name } => write!(formatter, "USDT probe `{name}`"),
            Self::Marker { provider: Some(provider), name } => {
                write!(formatter, "USDT probe `{provider}:{name}`")
            }
            Self::Tracepoint { name, .. } => write!(formatter, "tracepoint `{name}`"),
        }
    }
}

impl Point {
    /// `[[sdt_]PROVIDER:]NAME`. Manuals write a dash for two underscores.
    fn marker(text: &str) -> Self {
        let (provider, name) = text.split_once(':').map_or((None, text), |it| (Some(it.0), it.1));
        let provider = provider.map(|name| name.strip_prefix("sdt_").unwrap_or(name).into());
        Self::Marker { provider, name: name.replace('-', "__") }
    }

    /// One end of `START..END`.
    fn of_stretch(text: &str) -> Result<Self> {
        ensure!(!text.is_empty(), "--calls START..END lacks one of its probes; name both");
        let system = text.split_once(':').filter(|_| !text.starts_with("sdt_"));
        let tracefs = system.and_then(|_| Tracefs::open().ok());
        match system.zip(tracefs) {
            Some(((system, name), tracefs)) if !tracefs.names(|it| it == system).is_empty() => {
                match &tracefs.matching(system, name)?[..] {
                    [only] => Ok(Self::Tracepoint { id: only.id, name: text.into() }),
                    _ => bail!("`{text}` is several tracepoints; name one"),
                }
            }
            _ => Ok(Self::marker(text)),
        }
    }

    pub(super) fn is_event(text: &str) -> bool {
        ["uprobe:", "uretprobe:", "sdt_", "%sdt_"].iter().any(|start| text.starts_with(start))
    }

    /// `uprobe:BINARY:FUNCTION` or `sdt_PROVIDER:NAME`.
    pub(super) fn event(text: &str) -> Result<Spec> {
        let (kind, rest) = text.split_once(':').context("write it as sdt_PROVIDER:NAME")?;
        let point = match kind {
            "uretprobe" => bail!("a return probe can crash its program; --calls times a function"),
            "uprobe" => {
                let parts = rest.split_once(':').filter(|it| !it.0.is_empty() && !it.1.is_empty());
                let (binary, name) = parts.context("write it as uprobe:BINARY:FUNCTION")?;
                Self::Function { binary: Some(binary.into()), name: name.into() }
            }
            _ if rest.contains([':', '/']) => {
                bail!("a probe takes no terms or modifiers; drop them")
            }
            _ => Self::marker(text.trim_start_matches('%')),
        };
        Ok(Spec { probe: Some(point), ..Spec::new(text, Attr::of_probe()) })
    }
}

#[derive(Clone, Debug)]
pub enum Bounds {
    Function(Point),
    Stretch([Point; 2]),
}

#[derive(Clone, Debug)]
pub struct CallPlan {
    pub choice: CallChoice,
    pub bounds: Bounds,
}

impl CallPlan {
    fn new(choice: &CallChoice) -> Result<Self> {
        let text = choice.subject.trim();
        ensure!(
            (1..=MAX_NAME_BYTES).contains(&text.len()),
            "--calls takes a function, or START..END, of at most {MAX_NAME_BYTES} bytes"
        );
        // Mangled and variadic names have dots of their own.
        let is_name = text.starts_with("_Z") || text.contains('(');
        let bounds = match text.split_once("..").filter(|_| !is_name) {
            Some((start, end)) => {
                let points = [Point::of_stretch(start.trim())?, Point::of_stretch(end.trim())?];
                ensure!(points[0] != points[1], "--calls START..END needs two different probes");
                Bounds::Stretch(points)
            }
            None => Bounds::Function(Point::Function { binary: None, name: text.into() }),
        };
        Ok(Self { choice: choice.clone(), bounds })
    }

    pub fn following(&self) -> Following {
        match self.bounds {
            Bounds::Function(_) => Following::Function,
            Bounds::Stretch(_) => Following::Stretches,
        }
    }
}

pub(super) fn check_terms(filter: &Filter) -> Result<()> {
    use Field::*;
    let has =
        |it| matches!(it, Ip | Mode | Pid | Tid | Cpu | Period | Cgroup | Uid | Gid | Wait | State);
    match filter.terms().find(|term| !has(term.field)) {
        Some(term) => bail!("a probe's hit has no `{}`; drop the term", term.names[0]),
        None => Ok(()),
    }
}

impl PlannedEvent {
    /// Sets up the attr of a probe, for which the target's threads need no descriptors.
    pub(super) fn sample_hits(&mut self, options: &Options) -> Result<()> {
        let name = &self.spec.name;
        ensure!(
            options.sampling.level != Some(Level::Kernel),
            "--all-kernel leaves nothing of `{name}`; drop one of them"
        );
        let of_others = SampleType::WEIGHT
            | SampleType::WEIGHT_STRUCT
            | SampleType::ADDR
            | SampleType::DATA_SRC
            | SampleType::PHYS_ADDR
            | SampleType::DATA_PAGE_SIZE
            | SampleType::TRANSACTION;
        (self.spec.rate, self.reach) = (Some(Rate::Period(1)), Reach::WholeCpus);
        super::sampling::configure_sampling(&mut self.spec, options)?;
        self.spec.attr.sample_type -= of_others;
        self.spec.attr.flags |= Flags::EXCLUDE_KERNEL;
        Ok(())
    }
}

impl Plan {
    pub fn has_probes(&self) -> bool {
        self.calls.is_some() || self.has_uprobes()
    }

    /// Whether any of them is in a program.
    pub fn has_uprobes(&self) -> bool {
        let is_of_kernel = |calls: &CallPlan| {
            matches!(
                calls.bounds,
                Bounds::Stretch([Point::Tracepoint { .. }, Point::Tracepoint { .. }])
            )
        };
        self.calls.iter().any(|calls| !is_of_kernel(calls))
            || self.events.iter().any(|event| event.spec.probe.is_some())
    }

    pub(super) fn follow_calls(&mut self, options: &Options) -> Result<()> {
        let Some(choice) = &options.calls else { return Ok(()) };
        let sampling = &options.sampling;
        ensure!(
            sampling.clock == Clock::MONOTONIC,
            "calls are timed by the monotonic clock; drop -k"
        );
        ensure!(
            sampling.aggregate.is_none() || choice.threshold.is_none(),
            "--aggregate merges the samples of fast and slow calls; drop it or --slower-than"
        );
        self.calls = Some(CallPlan::new(choice)?);
        Ok(())
    }

    /// What the events' samples must be in to be kept.
    pub(super) fn confinement(&self) -> Following {
        let filter = self.calls.as_ref().filter(|calls| calls.choice.is_filter());
        filter.map_or(Following::Nothing, CallPlan::following)
    }

    /// Refuses the flags that no event has a use for.
    pub(super) fn check_probes(&self, Options { sampling, target, .. }: &Options) -> Result<()> {
        ensure!(
            !self.has_probes() || target.cgroups.iter().all(|name| *name == target.cgroups[0]),
            "probes go into the processes of one cgroup; give -G only one"
        );
        let specs = || self.events.iter().map(|event| &event.spec);
        if let Some(spec) = specs().find(|spec| spec.tracepoint.is_some()) {
            ensure!(
                self.confinement() == Following::Nothing,
                "--calls cannot choose among the hits of `{}`, as a tracepoint takes no eBPF program; \
                 record it apart",
                spec.name
            );
        }
        if specs().any(|spec| spec.attr.event_kind() == EventKind::Probe)
            && specs().all(|spec| spec.attr.event_kind().is_from_ebpf())
        {
            ensure!(
                sampling.rate.is_none_or(|rate| rate == Rate::Period(1)),
                "a probe takes every hit, so -F and -c have nothing to set; use a filter, or --aggregate"
            );
            let lacking = specs().fold(sampling.fields, |rest, spec| rest - spec.attr.sample_type);
            if let Some((field, _)) = (lacking - SampleType::CALLCHAIN).iter_names().next() {
                bail!(
                    "a probe's hit has no `{}`; drop the flag that records it",
                    field.to_lowercase()
                );
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn described(subject: &str) -> Result<String> {
        let choice = CallChoice { subject: subject.into(), threshold: None, snapshot_gap: None };
        Ok(match CallPlan::new(&choice)?.bounds {
            Bounds::Function(point) => point.to_string(),
            Bounds::Stretch([start, end]) => format!("{start} to {end}"),
        })
    }

    #[test]
    fn dots_make_a_stretch_unless_they_are_part_of_a_name() {
        let stretch = "USDT probe `query__start` to USDT probe `pg:query__done`";
        assert_eq!(described("query-start .. sdt_pg:query__done").unwrap(), stretch);
        for name in ["ns::log(char const*, ...)", "_ZN3a..b1cE", "f.part.0"] {
            assert_eq!(described(name).unwrap(), format!("function `{name}`"));
        }
        for bad in ["", " ", "a..", "..b", "a..a"] {
            assert!(described(bad).is_err(), "{bad}");
        }
    }
}
