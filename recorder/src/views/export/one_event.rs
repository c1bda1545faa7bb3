//! Chooses the event that a view shows, and counts what it gets of that.

use anyhow::{Result, bail, ensure};

use super::chosen::{ChosenEvent, Drawn};
use crate::format::Header;
use crate::format::event_kind::{EventKind, SampleRole};
use crate::format::event_name::{HEAP, WALL, split_core_pmu};
use crate::format::ledger::Ledger;
use crate::format::record::Record;
use crate::format::sample::Sample;
use crate::machine::Machine;
use crate::pipeline::Consumer;
use crate::pipeline::heap::Lifetime;
use crate::views::{heap, ledger, report};

/// A consumer that forwards only one event's samples to `inner`: the event called `name`, or by
/// default both events of `--wall`, or else the first event, for which `heap` stands if that is `alloc`.
pub struct OneEvent<'a, V> {
    name: Option<&'a str>,
    /// The selected events. There are several for `--wall`, or if each type of core has its own
    /// copy of the event and `name` does not pick one copy.
    indexes: Vec<usize>,
    passes: Passes,
    drawn: Drawn,
    inner: V,
}

/// Which samples a [`OneEvent`] forwards besides the chosen event's.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Passes {
    NoOthers,
    /// With either of `alloc` and `heap`, the other.
    BothOfMemory,
    All,
}

/// The indexes of the events that `name` selects. See [`OneEvent`].
pub fn choose_events(header: &Header, name: Option<&str>) -> Result<Vec<usize>> {
    if let Some(both) = header.events.wall()
        && name.is_none_or(|name| name == WALL)
    {
        return Ok(both.into());
    }
    if let Some(heap) = header.events.of_kind(EventKind::Heap)
        && name.is_none()
        && header.events.of_kind(EventKind::Alloc) == Some(0)
    {
        return Ok(vec![heap]);
    }
    let sampled = || header.events.iter().enumerate().filter(|(_, event)| !event.attr.is_dummy());
    let fits = |known: &str, is_exact: bool| {
        let plain =
            if is_exact { Some(known) } else { known.rsplit_once(':').map(|parts| parts.0) };
        name.is_none() || plain == name
    };
    for is_exact in [true, false] {
        for (index, event) in sampled() {
            let of_any_core = split_core_pmu(&event.name).map(|parts| parts.1);
            if fits(of_any_core.as_deref().unwrap_or(&event.name), is_exact) {
                return Ok(header.events.siblings(index).collect());
            } else if fits(&event.name, is_exact) {
                return Ok(vec![index]);
            }
        }
    }
    let names: Vec<_> = sampled().map(|(_, event)| event.name.as_str()).collect();
    ensure!(
        name != Some(HEAP) || header.events.of_kind(EventKind::Alloc).is_none(),
        "the recording has allocations but not their frees; record with --heap, or give --event alloc"
    );
    bail!(
        "the recording has no event `{}`; give --event one of {}",
        name.unwrap_or_default(),
        names.join(", ")
    )
}

impl<'a, V> OneEvent<'a, V> {
    pub fn new(name: Option<&'a str>, inner: V) -> Self {
        Self { name, indexes: Vec::new(), passes: Passes::NoOthers, drawn: Drawn::default(), inner }
    }

    /// For a view that shows every event unless one is named.
    pub fn or_all(name: Option<&'a str>, inner: V) -> Self {
        Self {
            passes: if name.is_none() { Passes::All } else { Passes::NoOthers },
            ..Self::new(name, inner)
        }
    }

    /// For pprof, where one profile has both `alloc` and `heap`.
    pub fn with_both_of_memory(self) -> Self {
        Self { passes: Passes::BothOfMemory, ..self }
    }

    /// The inner consumer. Fails if the recording lacks the event.
    pub fn into_inner(self, header: &Header) -> Result<V> {
        if self.passes == Passes::All { Ok(self.inner) } else { Ok(self.finish(header)?.1) }
    }

    #[inline]
    fn indexes(&mut self, header: &Header) -> Result<&[usize]> {
        if self.indexes.is_empty() {
            self.indexes = choose_events(header, self.name)?;
        }
        Ok(&self.indexes)
    }

    /// Returns the events that were selected, and the inner consumer.
    pub fn finish(mut self, header: &Header) -> Result<(EventChoice, V)> {
        Ok((
            EventChoice {
                indexes: self.indexes(header)?.into(),
                is_by_name: self.name.is_some(),
                drawn: self.drawn,
            },
            self.inner,
        ))
    }
}

/// The events that a [`OneEvent`] selected.
pub struct EventChoice {
    indexes: Vec<usize>,
    /// Whether the user named the event.
    is_by_name: bool,
    drawn: Drawn,
}

impl EventChoice {
    /// Like [`Self::describe`], but fails if there are no samples to show. Also tells the user
    /// which other events have samples.
    pub fn check(self, header: &Header, ledger: &Ledger, has_samples: bool) -> Result<ChosenEvent> {
        let others = ledger::sampled_events(header, ledger).filter(|(other, event, tally)| {
            !self.indexes.contains(other)
                && tally.kept > 0
                && event.attr.role() != SampleRole::Cause
        });
        let others: Vec<_> = others.map(|(_, event, _)| event.name.as_str()).collect();
        let chosen = self.describe(header, ledger);
        let event = &chosen.event;
        match (has_samples, others.is_empty()) {
            (false, true) => bail!("{}", report::why_empty(header, ledger)),
            (false, false) if event.attr.event_kind() == EventKind::Heap => {
                bail!("{}", heap::why_empty(ledger))
            }
            (false, false) => bail!(
                "no sample of {} is selected; give --event one of {}",
                event.name,
                others.join(", ")
            ),
            (true, false) if !self.is_by_name => {
                log::info!("showing {}; --event chooses {}", event.name, others.join(" or "));
            }
            _ => {}
        }
        Ok(chosen)
    }

    pub fn describe(&self, header: &Header, ledger: &Ledger) -> ChosenEvent {
        ChosenEvent::new(header, ledger, self.indexes.clone(), self.drawn)
    }
}

impl<V: Consumer> Consumer for OneEvent<'_, V> {
    fn wants_stacks(&self, event: usize) -> bool {
        self.inner.wants_stacks(event)
    }

    #[inline]
    fn sample(&mut self, header: &Header, machine: &mut Machine, sample: &Sample) -> Result<()> {
        let is_of_memory = |event: usize| header.events[event].attr.role() == SampleRole::Memory;
        if self.passes == Passes::All {
            return self.inner.sample(header, machine, sample);
        }
        if self.indexes(header)?.contains(&sample.event) {
            self.drawn.add(sample);
        } else if !(self.passes == Passes::BothOfMemory
            && is_of_memory(sample.event)
            && is_of_memory(self.indexes[0]))
        {
            return Ok(());
        }
        self.inner.sample(header, machine, sample)
    }

    fn draws_wakers(&self) -> bool {
        self.inner.draws_wakers()
    }

    fn takes_late_waits(&self) -> bool {
        self.inner.takes_late_waits()
    }

    fn draws_freed_blocks(&self) -> bool {
        self.inner.draws_freed_blocks()
    }

    fn block_lasts(&mut self, lifetime: Lifetime) {
        self.inner.block_lasts(lifetime);
    }

    fn woken_by(&mut self, machine: &mut Machine, waker: &Sample) {
        self.inner.woken_by(machine, waker);
    }

    fn record(&mut self, header: &Header, machine: &mut Machine, record: Record) -> Result<()> {
        self.inner.record(header, machine, record)
    }

    fn mappings_changed(&mut self) {
        self.inner.mappings_changed();
    }
}
