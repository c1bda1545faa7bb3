//! The events of a recording, and which of them a record belongs to.

use foldhash::HashMap;

use super::OpenError;
use super::attr::{Attr, Flags, SampleType};
use super::cursor::Cursor;
use super::event_kind::EventKind;
use super::event_kind::SampleRole;
use super::event_name::split_core_pmu;
use super::note::Note;
use super::record::{Kind, Record, Trailer};

pub const MAX_EVENTS: usize = 1 << 16;
pub const MAX_IDS: usize = 1 << 22;

#[derive(Clone, Debug)]
pub struct Event {
    pub attr: Attr,
    pub name: String,
    /// The kernel's id for each descriptor that was opened for the event.
    pub ids: Vec<u64>,
    /// The size of the group that this event leads, or 0 if it leads none. The group is this event
    /// and the ones that follow it.
    pub group_size: u32,
}

impl Event {
    pub fn unnamed(attr: Attr, ids: Vec<u64>) -> Self {
        Self { name: super::event_name::describe(&attr), attr, ids, group_size: 0 }
    }

    /// A trailer that attributes a record to this event.
    pub fn trailer(&self, time: u64) -> Trailer {
        Trailer { id: self.ids.first().copied().unwrap_or(0), time, ..Trailer::default() }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Events {
    list: Vec<Event>,
    by_id: HashMap<u64, u32>,
    /// The index of the id among a sample's words. The first event's layout is used for all events.
    sample_id_word: Option<usize>,
    /// The same for the trailer of other records, counted from the last word.
    trailer_id_from_end: Option<usize>,
    /// Whether the position of the time in a sample differs between events.
    time_word_varies: bool,
}

impl std::ops::Deref for Events {
    type Target = [Event];

    fn deref(&self) -> &[Event] {
        &self.list
    }
}

impl Events {
    pub fn push(&mut self, event: Event) -> Result<(), OpenError> {
        if self.list.len() == MAX_EVENTS {
            return Err(OpenError::TooMany { what: "events", limit: MAX_EVENTS });
        }
        if self.by_id.len() + event.ids.len() > MAX_IDS {
            return Err(OpenError::TooMany { what: "event ids", limit: MAX_IDS });
        }
        let attr = &event.attr;
        match self.list.first() {
            Some(first) => self.time_word_varies |= time_word(attr) != time_word(&first.attr),
            None => {
                self.sample_id_word = sample_id_word(attr);
                let is_id = |field: &_| matches!(*field, SampleType::ID | SampleType::IDENTIFIER);
                let fields: Vec<_> = Trailer::fields(attr).collect();
                self.trailer_id_from_end = fields.iter().rev().position(is_id);
            }
        }
        self.by_id.extend(event.ids.iter().map(|&id| (id, self.list.len() as u32)));
        self.list.push(event);
        Ok(())
    }

    /// The same events with other attrs.
    pub fn with_attrs(&self, attrs: impl IntoIterator<Item = Attr>) -> Result<Self, OpenError> {
        let mut changed = Self::default();
        for (event, attr) in self.iter().zip(attrs) {
            changed.push(Event { attr, ..event.clone() })?;
        }
        Ok(changed)
    }

    pub fn rename(&mut self, index: usize, name: String) {
        if let Some(event) = self.list.get_mut(index) {
            event.name = name;
        }
    }

    pub fn set_group_size(&mut self, leader: usize, size: u32) {
        if let Some(event) = self.list.get_mut(leader) {
            event.group_size = size;
        }
    }

    /// The indexes of all copies of an event, in order and including `index`. A hybrid machine has
    /// a copy of a hardware event for each type of core.
    pub fn siblings(&self, index: usize) -> impl Iterator<Item = usize> {
        let own = &self.list[index];
        let pmu_of = |event: &Event| (event.attr.kind, event.attr.config >> 32);
        let own_parts = split_core_pmu(&own.name);
        let is_copy = move |other: &Event| match (&own_parts, split_core_pmu(&other.name)) {
            (Some((own_pmu, own_name)), Some((pmu, name))) => *own_pmu != pmu && *own_name == name,
            _ => own.name == other.name && own.attr.is_hardware() && pmu_of(own) != pmu_of(other),
        };
        (0..self.list.len()).filter(move |&other| other == index || is_copy(&self.list[other]))
    }

    /// The index of the event whose samples are waits. A recording has at most one.
    pub fn waits(&self) -> Option<usize> {
        self.list.iter().position(|event| event.attr.role() == SampleRole::OffCpu)
    }

    /// The index of the first event of a kind.
    pub fn of_kind(&self, kind: EventKind) -> Option<usize> {
        self.list.iter().position(|event| event.attr.event_kind() == kind)
    }

    /// The indexes of the clock and the wait event of `--wall`, the lower one first.
    pub fn wall(&self) -> Option<[usize; 2]> {
        let clock = self.list.iter().position(|event| event.attr.is_part_of_wall())?;
        let waits = self.waits()?;
        Some([clock.min(waits), clock.max(waits)])
    }

    /// The events whose samples a view adds up with this event's, in order and including `index`.
    pub fn shown_with(&self, index: usize) -> Vec<usize> {
        let wall = self.wall().filter(|both| both.contains(&index));
        wall.map_or_else(|| self.siblings(index).collect(), Vec::from)
    }

    /// The index of the event with this id. Id 0 marks records that a tool synthesized, which
    /// belong to the first event.
    #[inline]
    pub fn with_id(&self, id: u64) -> Option<usize> {
        match self.by_id.get(&id) {
            Some(&index) => Some(index as usize),
            None => (id == 0 && !self.list.is_empty()).then_some(0),
        }
    }

    /// The event of a sample. `None` if its id is not listed.
    #[inline]
    pub fn of_sample(&self, record: Record) -> Option<usize> {
        match self.sample_id_word {
            Some(word) if self.list.len() > 1 => self.with_id(record.word(word)?),
            _ => (!self.list.is_empty()).then_some(0),
        }
    }

    /// The event and the trailer of a kernel record other than a sample.
    pub fn trailer(&self, record: Record) -> Option<(usize, Trailer)> {
        let listed = self.trailer_id_from_end.and_then(|from_end| {
            let start = record.body().len().checked_sub(8 * (from_end + 1))?;
            self.with_id(Cursor::new(&record.body()[start..]).u64()?)
        });
        let index = listed.unwrap_or(0);
        Some((index, Trailer::parse(record, &self.list.get(index)?.attr)?))
    }

    /// The time by which a record is sorted. `None` if it is not sorted, and is handled as it is
    /// read.
    #[inline(always)]
    pub fn time_of(&self, record: Record) -> Option<u64> {
        // When only samples have a time, sorting them would move them past their mappings.
        let first = self.list.first().filter(|first| first.attr.has(Flags::SAMPLE_ID_ALL))?;
        let time = if record.kind() == Kind::SAMPLE {
            let event =
                if self.time_word_varies { &self.list[self.of_sample(record)?] } else { first };
            record.word(time_word(&event.attr)?)?
        } else if record.kind().is_kernel() {
            self.trailer(record)?.1.time
        } else {
            Note::time_of(record)?
        };
        (time != 0 && time != u64::MAX).then_some(time)
    }
}

#[inline]
fn words_present(attr: &Attr, fields: SampleType) -> usize {
    (attr.sample_type & fields).bits().count_ones() as usize
}

/// The index of the time among a sample's words.
#[inline]
fn time_word(attr: &Attr) -> Option<usize> {
    let before = [SampleType::IDENTIFIER, SampleType::IP, SampleType::TID];
    attr.samples(SampleType::TIME)
        .then(|| before.into_iter().map(|field| usize::from(attr.samples(field))).sum())
}

fn sample_id_word(attr: &Attr) -> Option<usize> {
    if attr.samples(SampleType::IDENTIFIER) {
        return Some(0);
    }
    let before = SampleType::IP | SampleType::TID | SampleType::TIME | SampleType::ADDR;
    attr.samples(SampleType::ID).then(|| words_present(attr, before))
}
