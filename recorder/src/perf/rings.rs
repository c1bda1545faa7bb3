//! All the rings of a recording: for each CPU, one for samples and one for the side-band.

use anyhow::{Result, anyhow};
use bytes::BytesMut;
use log::info;
use rustix::io::Errno;
use rustix::param::page_size;
use rustix::process::Resource;

use super::refusal;
use super::relayed::Repair;
use super::ring::{Ring, RingError};
use crate::format::events::Event;
use crate::format::record::{HEADER_BYTES, Kind, Record};
use crate::host::clock::Clock;
use crate::host::limits;
use crate::plan::options::RingPages;
use crate::plan::{Plan, Role};
use crate::text::byte_size;

/// perf's default, which fills an unprivileged user's allowance of locked memory.
const SAMPLE_RING_BYTES: usize = 512 << 10;
/// Samples with stack dumps get a larger ring, with room for at least this many.
const SAMPLES_PER_RING: usize = 128;
const LARGEST_DEFAULT_BYTES: usize = 8 << 20;
const SIDE_BAND_RING_BYTES: usize = 256 << 10;
const SMALLEST_DEFAULT_BYTES: usize = 16 << 10;
/// An MMAP2 record with the longest path.
const LARGEST_SIDE_BAND_RECORD: usize = 4096 + 128;

/// A ring, and what is known of its overflows.
pub struct Watched {
    pub ring: Ring,
    /// The indexes of the events that write to it.
    pub writers: Vec<usize>,
    /// If one event alone takes samples here, its sorted ids.
    sole_sampler: Vec<u64>,
    /// What relayed samples need.
    pub repair: Option<Repair>,
    largest_record: usize,
    /// The sum of its LOST records.
    pub reported_losses: u64,
    /// It was full at the last drain, so there may be losses that no LOST record has told of yet.
    pub may_owe_a_report: bool,
    /// Something may have been lost since the events' counters were last read.
    pub disturbed: bool,
}

impl Watched {
    /// Appends the ring's records to `out`, with or without its LOST records.
    fn drain(&mut self, out: &mut BytesMut, keep_lost_records: bool) {
        let mut at = out.len();
        let room = self.ring.drain(out);
        if out.len() == at {
            return;
        }
        self.may_owe_a_report = room < self.largest_record;
        self.disturbed |= self.may_owe_a_report;
        while let Some(record) = Record::first(&out[at..]) {
            let len = record.bytes().len();
            if record.kind() == Kind::SAMPLE {
                let is_foreign = |id| self.sole_sampler.binary_search(&id).is_err();
                if let Some(own) =
                    self.sole_sampler.first().filter(|_| record.word(0).is_some_and(is_foreign))
                {
                    out[at + HEADER_BYTES..][..8].copy_from_slice(&own.to_le_bytes());
                } else {
                    at += len * record.repeats_in(&out[at + len..]);
                }
            } else if record.kind() == Kind::LOST {
                self.reported_losses += record.word(1).unwrap_or(0);
                self.disturbed = true;
                if !keep_lost_records {
                    out.copy_within(at + len.., at);
                    out.truncate(out.len() - len);
                    continue;
                }
            }
            at += len;
        }
    }

    /// A LOST record names whichever event wrote next, and misses the final losses. The ledger
    /// takes the events' own counts instead, and the file must not tell of a loss twice.
    pub fn drain_samples(&mut self, out: &mut BytesMut) {
        let start = out.len();
        self.drain(out, false);
        self.repair.into_iter().for_each(|repair| repair.apply(out, start));
    }

    /// Here LOST records stay, so that perf warns of them.
    pub fn drain_side_band(&mut self, out: &mut BytesMut) {
        self.drain(out, true);
    }
}

pub struct Rings {
    pub samples: Vec<Watched>,
    pub side_band: Vec<Watched>,
}

impl Rings {
    /// Maps the rings, raising the soft limit on locked memory or shrinking them if need be.
    pub fn map(plan: &Plan, pages: RingPages, clock: Clock) -> Result<Self> {
        let default_pages = |bytes: usize, shrink: u32| (bytes >> shrink).div_ceil(page_size());
        let smallest = SMALLEST_DEFAULT_BYTES.max(2 * plan.largest_sample());
        let sample_ring_bytes = SAMPLE_RING_BYTES.max(
            (SAMPLES_PER_RING * plan.largest_sample())
                .next_power_of_two()
                .min(LARGEST_DEFAULT_BYTES),
        );
        let mut shrink = 0;
        loop {
            let samples = pages.samples.unwrap_or(default_pages(sample_ring_bytes, shrink));
            let side_band = pages.side_band.unwrap_or(default_pages(
                SIDE_BAND_RING_BYTES.min(sample_ring_bytes >> (shrink + 1)),
                0,
            ));
            let sizes = [samples, side_band].map(|pages| byte_size((pages * page_size()) as u64));
            let can_shrink = (pages.samples.is_none() || pages.side_band.is_none())
                && sample_ring_bytes >> (shrink + 1) >= smallest;
            match Self::map_exactly(plan, clock, samples, side_band) {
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

    fn map_exactly(
        plan: &Plan,
        clock: Clock,
        sample_pages: usize,
        side_band_pages: usize,
    ) -> Result<Self, RingError> {
        let mut rings = Self { samples: Vec::new(), side_band: Vec::new() };
        for lane in plan.lanes() {
            let (list, pages, wakeups, largest_record) = match plan.events[lane[0]].role {
                Role::SideBand => {
                    (&mut rings.side_band, side_band_pages, 4, LARGEST_SIDE_BAND_RECORD)
                }
                _ => (&mut rings.samples, sample_pages, 2, plan.largest_sample()),
            };
            for cpu in plan.online.iter() {
                let writers: Vec<_> = lane
                    .iter()
                    .copied()
                    .filter(|&event| plan.events[event].cpus.contains(cpu))
                    .collect();
                if !writers.is_empty() {
                    let ring = Ring::new(cpu, pages, wakeups, clock)?;
                    let (sole_sampler, reported_losses, may_owe_a_report, disturbed) =
                        Default::default();
                    list.push(Watched {
                        ring,
                        writers,
                        sole_sampler,
                        repair: None,
                        largest_record,
                        reported_losses,
                        may_owe_a_report,
                        disturbed,
                    });
                }
            }
        }
        Ok(rings)
    }

    /// Some kernels, 6.12 among them, give all software events of one kind the id of whichever
    /// sampled first, even another tool's. A ring with one sampling event can put that right.
    pub fn learn_ids(&mut self, events: &[Event]) {
        for ring in &mut self.samples {
            let samplers = ring
                .writers
                .iter()
                .map(|&event| &events[event])
                .filter(|event| !event.attr.is_dummy());
            if let [only] = samplers.collect::<Vec<_>>()[..] {
                ring.sole_sampler.clone_from(&only.ids);
                ring.sole_sampler.sort_unstable();
            }
        }
    }

    /// The size of all sample rings together.
    pub fn sample_bytes(&self) -> usize {
        self.samples.iter().map(|watched| watched.ring.capacity).sum()
    }

    pub fn all(&self) -> impl Iterator<Item = &Watched> {
        self.samples.iter().chain(&self.side_band)
    }
}
