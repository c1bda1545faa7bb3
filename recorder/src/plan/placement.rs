//! Decides where each clause of an event's filter is tested.

use std::sync::Arc;

use anyhow::{Result, bail};
use recorder_common::field::Field;

use super::PlannedEvent;
use super::capabilities::Capabilities;
use super::events::Spec;
use crate::filter::predicate::Predicate;
use crate::filter::{Clause, Filter, FilterContext};
use crate::format::attr::Flags;
use crate::format::labels::Declared;
use crate::format::tracing::{Tracepoint, counts_time};
use crate::host::cgroups::Hierarchy;
use crate::host::kernel_types::pid_namespace;
use crate::host::privileges;

/// The kernel accepts at most a page of filter text.
const MAX_EVENT_FILTER_BYTES: usize = 4000;

/// Where a clause is tested.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TestedBy {
    Ebpf,
    /// eBPF drops the samples that it can decide, and userspace tests the rest.
    EbpfThenUserspace,
    /// The kernel's own event filter for tracepoints. An eBPF program on a tracepoint would hide
    /// the dropped hits from every other tool too.
    EventFilter,
    Userspace,
}

/// Whether and how the kernel may test an event's filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelFiltering {
    /// The kernel gets the filter once, at the start.
    Fixed,
    /// The eBPF program can be given another filter. It keeps all samples during the change, so
    /// userspace tests the clauses too.
    Changeable,
    /// Only userspace tests the filter.
    Off,
}

/// An event's filter, and where each of its clauses is tested.
pub struct Placement {
    pub filter: Filter,
    /// One entry for each clause of `filter`.
    pub tested_by: Vec<TestedBy>,
    /// The clauses that userspace tests.
    pub in_userspace: Option<Arc<Filter>>,
    /// The text of the tracepoint's event filter in the kernel.
    pub event_filter: Option<String>,
}

/// Resolves the cgroup paths and tracepoint fields in an event's filter, on this host.
struct HostScope<'a>(&'a Spec, &'a dyn Capabilities, &'a [Declared]);

impl FilterContext for HostScope<'_> {
    fn cgroup(&self, path: &str) -> Result<String, String> {
        let found = Hierarchy::find().and_then(|hierarchy| hierarchy.canonical_path(path));
        found.map_err(|error| error.to_string())
    }

    fn cgroup_id(&self, path: &str) -> Option<u64> {
        let cgroup = Hierarchy::find().ok()?.open(path).ok()?;
        if self.1.samples_have_cgroup_id(&cgroup) { None } else { cgroup.id() }
    }

    fn tracepoint(&self) -> Option<&Tracepoint> {
        self.0.tracepoint.as_ref()
    }

    fn labels(&self) -> &[Declared] {
        self.2
    }
}

/// Whether the clause has facts, and all of them are about cgroups. The kernel can then always
/// decide it, except just after a cgroup is created. So userspace need not be able to test the
/// clause's other terms.
pub(super) fn has_only_cgroup_facts(clause: &Clause) -> bool {
    let mut facts = clause.facts().map(|(_, predicate)| predicate).peekable();
    facts.peek().is_some() && facts.all(|predicate| matches!(predicate, Predicate::Cgroup { .. }))
}

impl Placement {
    /// The event's rate must already be set.
    pub fn new(
        texts: &[String],
        PlannedEvent { spec: event, source, labels, .. }: &PlannedEvent,
        kernel_filtering: KernelFiltering,
        host: &dyn Capabilities,
    ) -> Result<Self> {
        let labels = labels.as_ref().map_or(&[][..], |it| &it.declared);
        let filter = Filter::new(texts, &HostScope(event, host, labels))?;
        let is_from_ebpf = event.attr.event_kind().is_from_ebpf();
        source.check_filter(&filter)?;
        // Only a perf event's sample has a task's pid and tid whatever the pid namespace.
        let knows_task_ids =
            || if is_from_ebpf { pid_namespace().is_none() } else { host.knows_all_task_ids() };
        // The number of filtered hits is known only as the difference of two counts, so the event
        // must count hits.
        let can_count_hits = !event.attr.has(Flags::FREQ) && !counts_time(&event.name);
        let mut pushed = Vec::new();
        let mut room = MAX_EVENT_FILTER_BYTES;
        // Stacks are unwound in userspace anyway, so a `stack` filter can do without eBPF.
        let does_without_ebpf = kernel_filtering == KernelFiltering::Off
            || filter.tests_stacks() && !host.may_use_ebpf();
        let tester_of = |clause: &Clause| {
            let tests_task_ids =
                || clause.terms().any(|term| matches!(term.field, Field::Pid | Field::Tid));
            if kernel_filtering == KernelFiltering::Off
                || event.tracepoint.is_none() && does_without_ebpf
                // The eBPF program does not scan a precise event's stack. See `bpf::settings`.
                || event.attr.precision() > 0 && clause.tests_only_stacks()
            {
                return TestedBy::Userspace;
            } else if event.tracepoint.is_none() {
                let is_certain =
                    clause.facts().next().is_none() && (!tests_task_ids() || knows_task_ids());
                return if is_certain { TestedBy::Ebpf } else { TestedBy::EbpfThenUserspace };
            }
            let Some(text) =
                clause.for_event_filter().filter(|text| can_count_hits && text.len() + 4 <= room)
            else {
                return TestedBy::Userspace;
            };
            room -= text.len() + 4;
            pushed.push(text);
            TestedBy::EventFilter
        };
        let tested_by: Vec<_> = filter.clauses.iter().map(tester_of).collect();
        let mut testers = tested_by.iter();
        let in_userspace = filter.only(|clause| match testers.next() {
            Some(TestedBy::Ebpf) => {
                kernel_filtering == KernelFiltering::Changeable && !clause.needs_kernel()
            }
            tester => matches!(tester, Some(TestedBy::EbpfThenUserspace | TestedBy::Userspace)),
        });
        for clause in in_userspace.iter().flat_map(|filter| &filter.clauses) {
            if let Some(need) = clause.needs().find(|need| need.bits.is_none())
                && (event.tracepoint.is_some()
                    || does_without_ebpf
                    || is_from_ebpf
                    || !has_only_cgroup_facts(clause))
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
                    "samples do not contain `{}`, so userspace cannot test `{}`, and {remedy}",
                    need.term,
                    clause.text
                );
            }
        }
        let event_filter = (!pushed.is_empty()).then(|| pushed.join(" && "));
        Ok(Self { filter, tested_by, in_userspace: in_userspace.map(Arc::new), event_filter })
    }

    pub fn uses_ebpf(&self) -> bool {
        self.tested_by
            .iter()
            .any(|tester| matches!(tester, TestedBy::Ebpf | TestedBy::EbpfThenUserspace))
    }
}
