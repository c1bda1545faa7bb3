//! A perf ring buffer on one CPU.

use std::mem::offset_of;
use std::sync::atomic::Ordering;

use bytes::BytesMut;
use perf_event_open_sys::bindings::perf_event_mmap_page;
use rustix::io::Errno;
use rustix::param::page_size;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::event::{EventFd, Subject};
use super::shared::SharedMemory;
use crate::format::attr::{Attr, Flags, pmu, software};
use crate::format::record::{Kind, Record};
use crate::host::clock::Clock;

const HEAD: usize = offset_of!(perf_event_mmap_page, data_head);
const TAIL: usize = offset_of!(perf_event_mmap_page, data_tail);

/// The ring belongs to a dummy event on the recorder's own thread, and the real events write to it.
/// A ring that belonged to a profiled thread would hang up when that thread ends.
pub struct Ring {
    pub cpu: u32,
    pub owner: EventFd,
    memory: SharedMemory,
    data_start: usize,
    pub capacity: usize,
    pub clock: Clock,
}

pub enum RingError {
    Open(Errno),
    Map(Errno),
}

/// Whether this is the COMM record that [`Ring::force_loss_report`] causes. No other COMM record is
/// too short to have a trailer.
pub fn is_trigger_record(record: Record) -> bool {
    record.kind() == Kind::COMM && record.bytes().len() <= 32
}

impl Ring {
    /// A ring of `pages` data pages, which wakes the recorder after each `1 / wakeups` of them.
    pub fn new(cpu: u32, pages: usize, wakeups: usize, clock: Clock) -> Result<Self, RingError> {
        let capacity = pages * page_size();
        let attr = Attr {
            flags: Flags::DISABLED | Flags::EXCLUDE_KERNEL | Flags::WATERMARK | Flags::USE_CLOCKID,
            wakeup_after: (capacity / wakeups) as u32,
            clock_id: clock.0,
            ..Attr::new(pmu::SOFTWARE, software::DUMMY)
        };
        let owner =
            EventFd::open(&attr, Subject::ThisThread, cpu, None).map_err(RingError::Open)?;
        Self::of_event(owner, cpu, pages, clock)
    }

    /// The ring of an event that writes to it itself.
    pub fn of_event(
        owner: EventFd,
        cpu: u32,
        pages: usize,
        clock: Clock,
    ) -> Result<Self, RingError> {
        let capacity = pages * page_size();
        let memory = SharedMemory::map(std::os::fd::AsFd::as_fd(&owner), page_size() + capacity)
            .map_err(|error| {
                RingError::Map(Errno::from_io_error(&error).unwrap_or(Errno::NOMEM))
            })?;
        Ok(Self { cpu, owner, memory, data_start: page_size(), capacity, clock })
    }

    /// Makes the kernel write any pending LOST record, which it does only in front of the next
    /// record. This thread sets its own name to cause such a record (see [`is_trigger_record`]).
    ///
    /// `drain` is called before, to make room, and after, to collect the records. Returns whether
    /// this thread could run on the ring's CPU, as it must.
    pub fn force_loss_report(&mut self, mut drain: impl FnMut(&mut Self)) -> bool {
        let mut only_there = CpuSet::new();
        let Ok(usual) = sched_getaffinity(None) else { return false };
        if self.cpu as usize >= CpuSet::MAX_CPU {
            return false;
        }
        only_there.set(self.cpu as usize);
        let attr = Attr {
            flags: Flags::COMM | Flags::EXCLUDE_KERNEL | Flags::USE_CLOCKID,
            clock_id: self.clock.0,
            ..Attr::new(pmu::SOFTWARE, software::DUMMY)
        };
        let outcome = sched_setaffinity(None, &only_there).and_then(|()| {
            let writer = EventFd::open(&attr, Subject::ThisThread, self.cpu, None)?;
            writer.write_to(&self.owner)?;
            drain(self);
            rustix::thread::set_name(&rustix::thread::name()?)
        });
        let _ = sched_setaffinity(None, &usual);
        drain(self);
        outcome.is_ok()
    }

    /// Moves the ring's records to `out`. Returns the least free space that a writer can have found
    /// since the last call, or `None` if there are no records.
    pub fn drain(&mut self, out: &mut BytesMut) -> Option<usize> {
        let append = |parts: [&[u8]; 2]| {
            out.reserve(parts[0].len() + parts[1].len());
            for part in parts {
                out.extend_from_slice(part);
            }
        };
        self.drain_with(append)
    }

    /// Like [`Self::drain`], but passes the records to `take` in place, as two slices: up to the
    /// ring's end, which can be in the middle of a record, and from its start.
    #[expect(unsafe_code, reason = "memory shared with the kernel")]
    pub fn drain_with(&mut self, take: impl FnOnce([&[u8]; 2])) -> Option<usize> {
        let tail = self.memory.word(TAIL).load(Ordering::Relaxed);
        let head = self.memory.word(HEAD).load(Ordering::Acquire);
        let len = (head.wrapping_sub(tail) as usize).min(self.capacity);
        if len == 0 {
            return None;
        }
        let start = tail as usize % self.capacity;
        let before_wrap = len.min(self.capacity - start);
        take([(start, before_wrap), (0, len - before_wrap)].map(|(offset, len)| {
            let offset = self.data_start + offset;
            // SAFETY: the kernel leaves the bytes from tail to head alone until the tail moves.
            unsafe { self.memory.bytes(offset..offset + len) }
        }));
        self.memory.word(TAIL).store(head, Ordering::SeqCst);
        let fullest = self.memory.word(HEAD).load(Ordering::SeqCst).wrapping_sub(tail);
        Some(self.capacity.saturating_sub(fullest as usize))
    }
}

#[cfg(test)]
impl Ring {
    /// A ring in private memory, which no kernel writes to.
    pub fn synthetic(cpu: u32, capacity: usize) -> Self {
        let owner = EventFd::dev_null();
        let memory = SharedMemory::private(page_size() + capacity);
        Self { cpu, owner, memory, data_start: page_size(), capacity, clock: Clock::MONOTONIC }
    }

    /// Appends records as the kernel would. There must be room.
    pub fn write(&mut self, records: &[u8]) {
        let head = self.memory.word(HEAD).load(Ordering::Relaxed) as usize;
        let (front, back) =
            records.split_at(records.len().min(self.capacity - head % self.capacity));
        self.memory.write(self.data_start + head % self.capacity, front);
        self.memory.write(self.data_start, back);
        self.memory.word(HEAD).store((head + records.len()) as u64, Ordering::Release);
    }
}
