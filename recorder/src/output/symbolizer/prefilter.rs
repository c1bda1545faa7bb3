//! Where ring bytes go straight out, picks the few samples that may need a name which is not yet
//! written. Only those have to be put in order and looked up.

use bytes::BytesMut;

use super::seen::{Salts, Seen};
use crate::format::Pid;
use crate::format::events::Events;
use crate::format::record::{Kind, Mode, Record};
use crate::format::sample::Sample;
use crate::format::side_band::SideBand;

/// Processes that share a slot only make each other's addresses count as new again.
const PROCESS_SLOTS: usize = 1024;
const KERNEL_SLOT: usize = PROCESS_SLOTS;

/// Of an address space's code.
#[derive(Clone, Copy, Default)]
struct Changes {
    count: u64,
    latest: u64,
}

pub struct Prefilter {
    seen: Seen,
    changes: Vec<Changes>,
    /// The process of the latest sample, and when its code or the kernel's last changed.
    process: Option<(Pid, u64)>,
    salts: Salts,
    /// The newest time so far.
    newest: u64,
    newest_at_last_mark: u64,
    /// A reader of all these records would deliver those up to this time.
    pub due: u64,
}

impl Default for Prefilter {
    fn default() -> Self {
        Self {
            seen: Seen::default(),
            changes: vec![Changes::default(); PROCESS_SLOTS + 1],
            process: None,
            salts: Salts::default(),
            newest: 0,
            newest_at_last_mark: 0,
            due: 0,
        }
    }
}

fn slot_of(pid: Pid) -> usize {
    pid.0 as usize % PROCESS_SLOTS
}

impl Prefilter {
    /// Copies to `out` the records that a namer must see, from about `len` bytes at the front of
    /// `records`, and no more than a round, which is all that a failed write should lose. Returns
    /// just how many bytes that was.
    pub fn pass(
        &mut self,
        events: &Events,
        records: &[u8],
        len: usize,
        out: &mut BytesMut,
    ) -> usize {
        let mut done = 0;
        while let Some(record) = Record::first(&records[done..]).filter(|_| done < len) {
            done += record.bytes().len();
            if record.kind() != Kind::SAMPLE {
                self.note(events, record);
            } else if let Some(event) = events.of_sample(record)
                && let Some(sample) = Sample::parse(record, &events[event].attr, event)
                && !self.may_be_new(&sample)
            {
                continue;
            }
            out.extend_from_slice(record.bytes());
            if record.kind() == Kind::FINISHED_ROUND {
                break;
            }
        }
        done
    }

    #[inline(always)]
    fn may_be_new(&mut self, sample: &Sample) -> bool {
        self.newest = self.newest.max(sample.time);
        let changed_at = match self.process {
            Some((pid, changed_at)) if pid == sample.pid => changed_at,
            _ => self.switch_process(sample.pid),
        };
        // An earlier sample's addresses may have meant other code.
        let mut is_new = sample.time <= changed_at;
        if !is_new {
            self.seen.add(&self.salts, sample, false, |_, _, _| is_new = true);
        }
        is_new
    }

    #[inline(never)]
    fn switch_process(&mut self, pid: Pid) -> u64 {
        let (kernel, own) = (self.changes[KERNEL_SLOT], self.changes[slot_of(pid)]);
        self.salts = Salts::new(kernel.count, (pid, own.count));
        self.process.insert((pid, kernel.latest.max(own.latest))).1
    }

    #[inline(never)]
    fn note(&mut self, events: &Events, record: Record) {
        let time = events.time_of(record).unwrap_or(0);
        self.newest = self.newest.max(time);
        if record.kind() == Kind::FINISHED_ROUND {
            self.due = std::mem::replace(&mut self.newest_at_last_mark, self.newest);
        }
        let slots = match SideBand::parse(record) {
            Some(SideBand::Mmap(map)) if map.mode == Mode::User => {
                slot_of(map.pid)..slot_of(map.pid) + usize::from(map.is_executable())
            }
            Some(SideBand::Fork(task)) if task.pid != task.parent_pid => {
                slot_of(task.pid)..slot_of(task.pid) + 1
            }
            Some(SideBand::Mmap(_) | SideBand::KernelSymbol(_)) => KERNEL_SLOT..KERNEL_SLOT + 1,
            // A sample is what has its process read from /proc again.
            None if record.kind() == Kind::LOST => 0..PROCESS_SLOTS,
            _ => return,
        };
        for changes in &mut self.changes[slots] {
            *changes = Changes { count: changes.count + 1, latest: changes.latest.max(time) };
        }
        self.process = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::synthetic::{FIRST_PID, Script, build};

    #[test]
    fn an_address_passes_once_for_each_process_role_and_state_of_its_code() {
        let (mut script, mut prefilter) = (Script::default(), Prefilter::default());
        let mut passes = |script: &mut Script| {
            let (records, mut out) = (script.take(), BytesMut::new());
            assert_eq!(
                prefilter.pass(&script.header.events, &records, usize::MAX, &mut out),
                records.len()
            );
            Record::all(&out).filter(|record| record.kind() == Kind::SAMPLE).count()
        };
        let (pid, twice) = (FIRST_PID, [&[0x1100, 0x1200][..]; 2]);
        let sample_each = |script: &mut Script, pid, stacks: &[&[u64]]| {
            stacks.iter().for_each(|stack| _ = script.sample(pid, stack));
        };
        sample_each(script.map(pid, 0x1000, "/a", build(1)), pid, &twice);
        assert_eq!(passes(&mut script), 1);
        sample_each(&mut script, pid, &[&[0x1100], &[0x1200, 0x1200]]);
        sample_each(&mut script, pid + PROCESS_SLOTS as i32, &twice);
        assert_eq!(passes(&mut script), 2);

        // The side-band is drained first, so samples from before a mapping can come after it.
        script.at(100).map(pid, 0x1000, "/b", build(2));
        sample_each(script.at(90), pid, &twice);
        assert_eq!(passes(&mut script), 2);
        sample_each(script.at(110), pid, &twice);
        assert_eq!(passes(&mut script), 1);
    }
}
