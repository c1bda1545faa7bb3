//! All the rings of a recording: for each CPU, one for samples and one for the side-band.

use anyhow::{Result, anyhow};
use bytes::BytesMut;
use log::info;
use rustix::io::Errno;
use rustix::param::page_size;
use rustix::process::Resource;

use super::pieces::Assembler;
use super::refusal;
use super::relayed::Repair;
use super::ring::{Ring, RingError, is_trigger_record};
use crate::format::attr::UserStack;
use crate::format::event_kind::EventKind;
use crate::format::events::{Event, Events};
use crate::format::record::{HEADER_BYTES, Kind, Record};
use crate::format::stack_copy::StackCopies;
use crate::host::clock::Clock;
use crate::host::limits;
use crate::plan::options::RingPages;
use crate::plan::{Plan, Role, SideBandScope};
use crate::text::byte_size;

/// perf's default, which fills an unprivileged user's allowance of locked memory.
const SAMPLE_RING_BYTES: usize = 512 << 10;
/// Samples with stack dumps get a larger ring, with room for at least this many.
const SAMPLES_PER_RING: usize = 128;
/// Copies of stacks vary in size, and the first of a thread can be hundreds of KiB.
const STACK_COPY_RING_BYTES: usize = 4 << 20;
const LARGEST_DEFAULT_BYTES: usize = 8 << 20;
/// The least size of a mapping's record. As a ring's watermark, it makes each new mapping wake the
/// recorder.
const SMALLEST_MAPPING_BYTES: usize = 104;
const SIDE_BAND_RING_BYTES: usize = 256 << 10;
/// The size of a side-band ring that the target shares with all other processes. It holds 15,000
/// records, which is tens of milliseconds of a process that does nothing but map code.
const SHARED_SIDE_BAND_RING_BYTES: usize = 2 << 20;
/// The size of the side-band ring of a CPU that is not sampled.
const SMALL_SIDE_BAND_RING_BYTES: usize = 64 << 10;
const SMALLEST_DEFAULT_BYTES: usize = 16 << 10;
/// An MMAP2 record with the longest path.
const LARGEST_SIDE_BAND_RECORD: usize = 4096 + 128;

/// A ring of samples, and what is known of its overflows.
pub struct SampleRing {
    pub ring: Ring,
    /// The indexes of the events that write to the ring. Rings with the same writers form a lane.
    pub writers: Vec<usize>,
    /// Whether its records have yet to be made into samples by their source.
    pub is_raw: bool,
    /// If only one event takes samples in this ring, that event's ids, sorted. See
    /// [`Rings::learn_ids`].
    sole_sampler: Vec<u64>,
    /// For events that were reopened: pairs of a new id and the id that the file's header lists in
    /// its place. The latest comes first.
    id_aliases: Vec<(u64, u64)>,
    /// Set if the ring's samples are relayed and need their fields moved.
    pub repair: Option<Repair>,
    /// Set if the ring's samples come with a copy of their stack.
    pub assembler: Option<Assembler>,
    largest_record: usize,
    /// The sum of the counts in the ring's LOST records.
    pub reported_losses: u64,
    /// The ring was full at the last drain, so there may be losses that no LOST record has reported
    /// yet.
    pub may_have_unreported_losses: bool,
    /// Something may have been lost since the events' counters were last read.
    pub may_have_new_losses: bool,
    /// Set if the events do not count their own losses. LOST records are then the only source, so a
    /// full ring is made to write them.
    pub relies_on_lost_records: bool,
}

/// Removes the LOST record or trigger record at `at`, and returns its count of losses.
///
/// The kernel's LOST record names whichever event wrote next. It also comes only with the next
/// record, and so misses the final losses. The file gets records that are made from the events' own
/// counts instead.
fn take_lost_record(out: &mut BytesMut, at: usize) -> u64 {
    let Some(record) = Record::first(&out[at..]) else { return 0 };
    let len = record.bytes().len();
    let count = if record.kind() == Kind::LOST { record.word(1).unwrap_or(0) } else { 0 };
    out.copy_within(at + len.., at);
    out.truncate(out.len() - len);
    count
}

impl SampleRing {
    pub fn new(ring: Ring, writers: Vec<usize>, largest_record: usize) -> Self {
        Self {
            ring,
            writers,
            is_raw: false,
            sole_sampler: Vec::new(),
            id_aliases: Vec::new(),
            repair: None,
            assembler: None,
            largest_record,
            reported_losses: 0,
            may_have_unreported_losses: false,
            may_have_new_losses: false,
            relies_on_lost_records: false,
        }
    }

    /// Applies `id_aliases` to the ids in `records`.
    fn replace_ids(&mut self, mut records: &mut [u8]) {
        while let Some(record) = Record::first(records)
            && !self.id_aliases.is_empty()
        {
            let (kind, len) = (record.kind(), record.bytes().len());
            let (record, rest) = records.split_at_mut(len);
            let places: &[usize] = match kind {
                Kind::SAMPLE => &[HEADER_BYTES],
                Kind::THROTTLE | Kind::UNTHROTTLE => &[HEADER_BYTES + 8, len - 8],
                _ => &[len - 8],
            };
            for &place in places {
                let id = &mut record[place..place + 8];
                if let Some((_, listed)) =
                    self.id_aliases.iter().find(|(new, _)| *id == new.to_le_bytes())
                {
                    id.copy_from_slice(&listed.to_le_bytes());
                }
            }
            records = rest;
        }
        // From now on only an event's latest descriptor writes, so older aliases can go.
        self.id_aliases.sort_by_key(|&(_, listed)| listed);
        self.id_aliases.dedup_by_key(|&mut (_, listed)| listed);
    }

    /// Appends the ring's records to `out`, and their stacks to `stacks`.
    pub fn drain(&mut self, out: &mut BytesMut, stacks: &mut StackCopies) {
        let start = out.len();
        let mut take = |ring: &mut Ring| match &mut self.assembler {
            Some(assembler) => ring.drain_with(|parts| assembler.take(parts, out, stacks)),
            None => ring.drain(out),
        };
        if let Some(room) = take(&mut self.ring) {
            let was_full = room < self.largest_record;
            self.may_have_new_losses |= was_full;
            self.may_have_unreported_losses = was_full
                && !(self.relies_on_lost_records
                    && self.ring.force_loss_report(|ring| _ = take(ring)));
        }
        self.replace_ids(&mut out[start..]);
        let mut at = start;
        while let Some(record) = Record::first(&out[at..]) {
            let len = record.bytes().len();
            if record.kind() == Kind::SAMPLE {
                let is_foreign = |id| self.sole_sampler.binary_search(&id).is_err();
                if let Some(own) = self.sole_sampler.first()
                    && record.word(0).is_some_and(is_foreign)
                {
                    out[at + HEADER_BYTES..][..8].copy_from_slice(&own.to_le_bytes());
                } else {
                    at += len * record.repeats_in(&out[at + len..]);
                }
            } else if record.kind() == Kind::LOST || is_trigger_record(record) {
                self.reported_losses += take_lost_record(out, at);
                self.may_have_new_losses = true;
                continue;
            }
            at += len;
        }
        if let Some(repair) = self.repair {
            repair.apply(out, start);
        }
    }
}

pub struct SideBandRing {
    pub ring: Ring,
    /// The sum of the counts in the ring's LOST records.
    pub reported_losses: u64,
    /// How many records the session has already counted as lost.
    pub known_losses: u64,
    /// This field and the next are as in [`SampleRing`].
    relies_on_lost_records: bool,
    pub may_have_unreported_losses: bool,
}

impl SideBandRing {
    /// Appends the ring's records to `out`. If more may have been lost than `known_losses`, returns
    /// a time before all the new losses: that of the last record before them, or 0 if there is
    /// none.
    pub fn drain(&mut self, out: &mut BytesMut, events: &Events) -> Option<u64> {
        let mut at = out.len();
        let was_full = self.ring.drain(out).is_some_and(|room| room < LARGEST_SIDE_BAND_RECORD);
        self.may_have_unreported_losses = was_full
            && !(self.relies_on_lost_records
                && self.ring.force_loss_report(|ring| _ = ring.drain(out)));
        let mut latest = None;
        let mut gap = None;
        let time_at = |out: &[u8], at: Option<usize>| {
            at.and_then(|at| events.time_of(Record::first(&out[at..])?)).unwrap_or(0)
        };
        while let Some(record) = Record::first(&out[at..]) {
            if record.kind() != Kind::LOST && !is_trigger_record(record) {
                latest = Some(at);
                at += record.bytes().len();
                continue;
            }
            self.reported_losses += take_lost_record(out, at);
            if self.reported_losses > self.known_losses {
                gap = gap.or(Some(time_at(out, latest)));
            }
        }
        gap.or_else(|| self.may_have_unreported_losses.then(|| time_at(out, latest)))
    }
}

pub struct Rings {
    /// The rings of one lane are adjacent.
    pub samples: Vec<SampleRing>,
    pub side_band: Vec<SideBandRing>,
    /// See [`Role::Bystanders`].
    pub bystanders: Vec<SideBandRing>,
}

impl Rings {
    /// Maps the rings, raising the soft limit on locked memory or shrinking them if need be.
    pub fn map(plan: &Plan, pages: RingPages, clock: Clock) -> Result<Self> {
        let default_pages = |bytes: usize, shrink: u32| (bytes >> shrink).div_ceil(page_size());
        let smallest = SMALLEST_DEFAULT_BYTES.max(2 * plan.largest_sample());
        let copies_stacks = plan.events.iter().any(|event| event.user_stack == UserStack::Copied);
        let least = if copies_stacks { STACK_COPY_RING_BYTES } else { SAMPLE_RING_BYTES };
        let sample_ring_bytes = least.max(
            (SAMPLES_PER_RING * plan.largest_sample())
                .next_power_of_two()
                .min(LARGEST_DEFAULT_BYTES),
        );
        let mut shrink = 0;
        loop {
            let samples = pages.samples.unwrap_or(default_pages(sample_ring_bytes, shrink));
            let side_band = pages.side_band.unwrap_or(match plan.side_band {
                SideBandScope::Target => {
                    default_pages(SIDE_BAND_RING_BYTES.min(sample_ring_bytes >> (shrink + 1)), 0)
                }
                SideBandScope::Everyone => default_pages(SHARED_SIDE_BAND_RING_BYTES, shrink),
            });
            let elsewhere = pages
                .side_band
                .unwrap_or(side_band.min(default_pages(SMALL_SIDE_BAND_RING_BYTES, 0)));
            let sizes = [samples, side_band].map(|pages| byte_size((pages * page_size()) as u64));
            let can_shrink = (pages.samples.is_none() || pages.side_band.is_none())
                && sample_ring_bytes >> (shrink + 1) >= smallest;
            match Self::map_exactly(plan, clock, samples, [side_band, elsewhere]) {
                Ok(rings) if shrink == 0 => return Ok(rings),
                Ok(rings) => {
                    info!(
                        "locked memory is short, so the rings were shrunk to {} for samples and {} \
                         for the side-band; raise `ulimit -l` if any are lost",
                        sizes[0], sizes[1]
                    );
                    return Ok(rings);
                }
                Err(RingError::Map(Errno::PERM))
                    if limits::raise(Resource::Memlock, "locked memory") => {}
                Err(RingError::Map(Errno::PERM)) if can_shrink => shrink += 1,
                Err(RingError::Map(Errno::PERM)) => return Err(refusal::locked_memory(&sizes[0])),
                Err(RingError::Map(errno)) => {
                    return Err(anyhow!(
                        "cannot map rings of {}: {errno}; pass a smaller -m",
                        sizes[0]
                    ));
                }
                Err(RingError::Open(errno)) => return Err(refusal::any_event(errno)),
            }
        }
    }

    /// `side_band_pages` has the size for a CPU that is sampled, and the size for any other.
    fn map_exactly(
        plan: &Plan,
        clock: Clock,
        sample_pages: usize,
        side_band_pages: [usize; 2],
    ) -> Result<Self, RingError> {
        let mut rings = Self { samples: Vec::new(), side_band: Vec::new(), bystanders: Vec::new() };
        let largest_sample = plan.largest_sample();
        let relies_on_lost_records = !plan.events_count_losses;
        for lane in plan.lanes() {
            for cpu in plan.online.iter() {
                let writers: Vec<_> = lane
                    .iter()
                    .copied()
                    .filter(|&event| plan.events[event].cpus.contains(cpu))
                    .collect();
                match writers.first().map(|&event| plan.events[event].role) {
                    None => {}
                    Some(role @ (Role::SideBand | Role::Bystanders)) => {
                        let pages = side_band_pages[usize::from(!plan.sample_cpus.contains(cpu))];
                        let wakeups = if plan.needs.mmap_wakeups && role == Role::SideBand {
                            pages * page_size() / SMALLEST_MAPPING_BYTES
                        } else {
                            4
                        };
                        let ring = Ring::new(cpu, pages, wakeups, clock)?;
                        let list = match role {
                            Role::SideBand => &mut rings.side_band,
                            _ => &mut rings.bystanders,
                        };
                        list.push(SideBandRing {
                            ring,
                            reported_losses: 0,
                            known_losses: 0,
                            relies_on_lost_records,
                            may_have_unreported_losses: false,
                        });
                    }
                    Some(_) => {
                        // Copies of large stacks fill a ring in a millisecond.
                        let is_urgent = plan.events[writers[0]].user_stack == UserStack::Copied;
                        let ring =
                            Ring::new(cpu, sample_pages, if is_urgent { 8 } else { 2 }, clock)?;
                        let is_raw = plan.events[writers[0]].has_raw_rings;
                        let ring = SampleRing::new(ring, writers, largest_sample);
                        rings.samples.push(SampleRing { relies_on_lost_records, is_raw, ..ring });
                    }
                }
            }
        }
        Ok(rings)
    }

    /// Stores the ids of each ring's only sampling event, so that the drain can correct wrong ids.
    /// Some kernels, 6.12 among them, give all software events of one kind the id of whichever
    /// sampled first, even another tool's.
    pub fn learn_ids(&mut self, events: &[Event]) {
        for ring in &mut self.samples {
            let samplers = ring
                .writers
                .iter()
                .map(|&event| &events[event])
                // The samples of `heap` are made later, from those of `alloc`.
                .filter(|event| {
                    !event.attr.is_dummy() && event.attr.event_kind() != EventKind::Heap
                });
            if let [only] = samplers.collect::<Vec<_>>()[..] {
                ring.sole_sampler.clone_from(&only.ids);
                ring.sole_sampler.sort_unstable();
            }
        }
    }

    /// Makes the records of a reopened event keep the ids that the event had at first.
    pub fn alias_ids(&mut self, index: usize, event: &Event, new_ids: &[u64]) {
        let rings = self.samples.iter_mut().filter(|ring| ring.writers.contains(&index));
        for (ring, (&new, &listed)) in rings.zip(new_ids.iter().zip(&event.ids)) {
            ring.id_aliases.insert(0, (new, listed));
        }
    }

    /// The size of all sample rings together.
    pub fn sample_bytes(&self) -> usize {
        self.samples.iter().map(|samples| samples.ring.capacity).sum()
    }

    /// The rings that an event writes to.
    pub fn of_event(&self, event: usize, role: Role) -> impl Iterator<Item = &Ring> {
        let side_band = match role {
            Role::SideBand => self.side_band.iter(),
            Role::Bystanders => self.bystanders.iter(),
            Role::Samples | Role::Switches => [].iter(),
        };
        let shared = self.samples.iter().filter(move |it| it.writers.contains(&event));
        side_band.map(|it| &it.ring).chain(shared.map(|it| &it.ring))
    }
}
