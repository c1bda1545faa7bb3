//! Compiles a filter for the events of a recording, which must hold what it tests.

use std::sync::Arc;

use anyhow::{Result, bail};

use crate::filter::{Cgroup, Filter, Scope};
use crate::format::Header;
use crate::format::events::Event;
use crate::format::tracing::Tracepoint;

struct Recorded<'a>(Option<&'a Tracepoint>);

impl Scope for Recorded<'_> {
    fn cgroup(&self, path: &str) -> Result<Cgroup, String> {
        Ok(Cgroup { path: format!("/{}", path.trim_matches('/')), id: None })
    }

    fn tracepoint(&self) -> Option<&Tracepoint> {
        self.0
    }
}

/// The filter of each event. Events that take no samples have none.
pub fn compile(texts: &[String], header: &Header) -> Result<Vec<Option<Arc<Filter>>>> {
    let mut plain = None;
    let mut for_event = |event: &Event, tracepoint: Option<Tracepoint>| -> Result<Arc<Filter>> {
        let filter = match (&tracepoint, &plain) {
            (None, Some(shared)) => Arc::clone(shared),
            _ => Arc::new(Filter::new(texts, &Recorded(tracepoint.as_ref()))?),
        };
        for need in filter.needs() {
            match need.bits {
                None => bail!(
                    "no sample records `{}`, so a file cannot be filtered by it; give the filter to `recorder record`",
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
        if tracepoint.is_none() {
            plain = Some(Arc::clone(&filter));
        }
        Ok(filter)
    };
    let events = header.events.iter().zip(header.tracepoints());
    events
        .map(|(event, tracepoint)| {
            (!event.attr.is_dummy()).then(|| for_event(event, tracepoint)).transpose()
        })
        .collect()
}
