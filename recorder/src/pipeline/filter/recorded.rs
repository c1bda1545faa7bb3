//! Compiles a filter for the events of a recording, and checks that their samples have the fields
//! that it tests.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use foldhash::HashMap;
use recorder_common::field::Field;

use crate::filter::{Filter, FilterContext};
use crate::format::Header;
use crate::format::attr::pmu;
use crate::format::event_kind::{EventKind, SampleRole};
use crate::format::event_name::WAITS;
use crate::format::events::Event;
use crate::format::labels::Declared;
use crate::format::tracing::Tracepoint;

/// Resolves a filter's names for a recorded event, which may be a tracepoint.
struct Recorded<'a>(Option<&'a Tracepoint>, &'a [Declared]);

impl FilterContext for Recorded<'_> {
    fn cgroup(&self, path: &str) -> Result<String, String> {
        Ok(format!("/{}", path.trim_matches('/')))
    }

    fn tracepoint(&self) -> Option<&Tracepoint> {
        self.0
    }

    fn labels(&self) -> &[Declared] {
        self.1
    }
}

/// Returns the filter of each event. Events that take no samples get none. Nor do wakers, which are
/// kept or dropped with their waits.
pub fn compile(texts: &[String], header: &Header) -> Result<Vec<Option<Arc<Filter>>>> {
    // Events with the same tracepoint, or with none, share a filter.
    let tracepoints = header.tracepoints_by_id();
    let mut compiled = HashMap::default();
    let mut for_event = |index: usize, event: &Event| -> Result<Arc<Filter>> {
        let is_tracepoint = event.attr.kind == pmu::TRACEPOINT;
        let tracepoint = if is_tracepoint { tracepoints.get(&event.attr.config) } else { None };
        let filter = Arc::clone(match compiled.entry(tracepoint.map(|tracepoint| tracepoint.id)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(Arc::new(Filter::new(texts, &Recorded(tracepoint, &header.labels))?))
            }
        });
        check_waits(&filter, event, header.events.waits() == Some(index))?;
        ensure!(
            filter.terms().all(|term| term.field != Field::Size)
                || header.events.of_kind(EventKind::Alloc).is_some(),
            "`size` is about allocations, and the recording has none; record with --allocs or --heap"
        );
        for need in filter.needs() {
            match need.bits {
                None => bail!(
                    "samples do not contain `{}`, so a file cannot be filtered by it; give the filter to `recorder record`",
                    need.term
                ),
                Some(bits) if !bits.is_empty() && !event.attr.samples(bits) => {
                    bail!(
                        "the samples of {} have no `{}`; record with {}",
                        event.name,
                        need.term,
                        need.record_flag
                    )
                }
                Some(_) => {}
            }
        }
        Ok(filter)
    };
    let mut filters = Vec::new();
    for (index, event) in header.events.iter().enumerate() {
        let is_filtered = !event.attr.is_dummy() && event.attr.role() != SampleRole::Cause;
        filters.push(if is_filtered { Some(for_event(index, event)?) } else { None });
    }
    Ok(filters)
}

/// Refuses tests on `wait` or `state` for waits that do not record them. A sample that is not a
/// wait needs neither field, since it counts as running.
fn check_waits(filter: &Filter, Event { attr, name, .. }: &Event, is_wait: bool) -> Result<()> {
    let tests = |field| filter.terms().any(|term| term.field == field);
    ensure!(
        is_wait || name != WAITS || !tests(Field::Wait) && !tests(Field::State),
        "perf's {WAITS} has neither `wait` nor `state`; record with `recorder record --off-cpu`"
    );
    ensure!(
        !is_wait || !tests(Field::Wait) || !attr.is_aggregated(),
        "--aggregate has merged these waits, so they have no `wait`; give the filter to `recorder record`"
    );
    Ok(())
}
