//! Decides where each clause of an event's filter is tested.

use std::sync::Arc;

use anyhow::{Result, bail};
use recorder_common::field::Field;

use super::PlannedEvent;
use super::capabilities::Capabilities;
use super::events::Spec;
use crate::filter::predicate::Predicate;
use crate::filter::{Clause, Filter, Scope};
use crate::format::attr::Flags;
use crate::format::tracing::{Tracepoint, counts_time};
use crate::host::cgroups::Hierarchy;
use crate::host::kernel_types::pid_namespace;
use crate::host::privileges;

/// The kernel takes a page of text.
const MAX_EVENT_FILTER_BYTES: usize = 4000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    Ebpf,
    /// eBPF drops what it is certain of, and userspace settles the rest.
    EbpfThenUserspace,
    /// The kernel's own filter for tracepoints. An eBPF program there would hide the dropped hits
    /// from every other tool.
    EventFilter,
    Userspace,
}

/// What may test an event's filter besides userspace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Means {
    /// The kernel, which gets the filter once.
    Fixed,
    /// A program that lets all samples pass while it gets another.
    Changeable,
    Nothing,
}

pub struct Placement {
    pub filter: Filter,
    /// For each clause.
    pub sites: Vec<Site>,
    /// The clauses that userspace tests.
    pub in_userspace: Option<Arc<Filter>>,
    pub event_filter: Option<String>,
}

struct ThisMachine<'a>(&'a Spec, &'a dyn Capabilities);

impl Scope for ThisMachine<'_> {
    fn cgroup(&self, path: &str) -> Result<String, String> {
        let found = Hierarchy::find().and_then(|hierarchy| hierarchy.canonical_path(path));
        found.map_err(|error| error.to_string())
    }

    fn cgroup_id(&self, path: &str) -> Option<u64> {
        let cgroup = Hierarchy::find().ok()?.open(path).ok()?;
        (!self.1.samples_name_cgroup(&cgroup)).then(|| cgroup.id())?
    }

    fn tracepoint(&self) -> Option<&Tracepoint> {
        self.0.tracepoint.as_ref()
    }
}

/// Whether the clause's only names are cgroups. The kernel is then certain of it except for a
/// moment after one is made, so userspace need not be able to test the rest.
pub(super) fn kernel_soon_settles(clause: &Clause) -> bool {
    let mut facts = clause.facts().map(|(_, predicate)| predicate).peekable();
    facts.peek().is_some() && facts.all(|predicate| matches!(predicate, Predicate::Cgroup { .. }))
}

impl Placement {
    /// The event's rate must be set.
    pub fn new(
        texts: &[String],
        PlannedEvent { spec: event, source, .. }: &PlannedEvent,
        means: Means,
        machine: &dyn Capabilities,
    ) -> Result<Self> {
        let filter = Filter::new(texts, &ThisMachine(event, machine))?;
        let is_from_ebpf = event.attr.event_kind().is_from_ebpf();
        source.check_filter(&filter)?;
        // Only a perf event's sample has the ids of a task in any namespace.
        let knows_task_ids =
            || if is_from_ebpf { pid_namespace().is_none() } else { machine.knows_all_task_ids() };
        // Filtered hits are known only from the difference of two counts, which must be of hits.
        let can_count_hits = !event.attr.has(Flags::FREQ) && !counts_time(&event.name);
        let (mut pushed, mut room) = (Vec::new(), MAX_EVENT_FILTER_BYTES);
        // Stacks are unwound in userspace anyway.
        let does_without_ebpf =
            means == Means::Nothing || filter.tests_stacks() && !machine.may_use_ebpf();
        let site_of = |clause: &Clause| {
            let tests_task_ids =
                || clause.terms().any(|term| matches!(term.field, Field::Pid | Field::Tid));
            if means == Means::Nothing || event.tracepoint.is_none() && does_without_ebpf {
                return Site::Userspace;
            } else if event.tracepoint.is_none() {
                let is_certain =
                    clause.facts().next().is_none() && (!tests_task_ids() || knows_task_ids());
                return if is_certain { Site::Ebpf } else { Site::EbpfThenUserspace };
            }
            let Some(text) =
                clause.for_event_filter().filter(|text| can_count_hits && text.len() + 4 <= room)
            else {
                return Site::Userspace;
            };
            room -= text.len() + 4;
            pushed.push(text);
            Site::EventFilter
        };
        let sites: Vec<_> = filter.clauses.iter().map(site_of).collect();
        let mut each_site = sites.iter();
        let in_userspace = filter.only(|clause| match each_site.next() {
            Some(Site::Ebpf) => means == Means::Changeable && !clause.needs_kernel(),
            site => matches!(site, Some(Site::EbpfThenUserspace | Site::Userspace)),
        });
        for clause in in_userspace.iter().flat_map(|filter| &filter.clauses) {
            if let Some(need) = clause.needs().find(|need| need.bits.is_none())
                && (event.tracepoint.is_some()
                    || does_without_ebpf
                    || is_from_ebpf
                    || !kernel_soon_settles(clause))
            {
                let remedy = match event.tracepoint {
                    Some(_) => "a tracepoint's terms are tested there; use -u, or `sample.pid`",
                    None if does_without_ebpf => &format!(
                        "the kernel needs CAP_BPF to; {}",
                        privileges::remedy("CAP_BPF and CAP_PERFMON")
                    ),
                    None => {
                        "its names may have to be; make it a clause of its own, joined by `&&` or `,`"
                    }
                };
                bail!(
                    "no sample records `{}`, so userspace cannot test `{}`, and {remedy}",
                    need.term,
                    clause.text
                );
            }
        }
        let event_filter = (!pushed.is_empty()).then(|| pushed.join(" && "));
        Ok(Self { filter, sites, in_userspace: in_userspace.map(Arc::new), event_filter })
    }

    pub fn uses_ebpf(&self) -> bool {
        self.sites.iter().any(|site| matches!(site, Site::Ebpf | Site::EbpfThenUserspace))
    }
}
