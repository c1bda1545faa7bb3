//! Picks the few samples that the symbolizer must see, when names are all that has to be added and
//! ring bytes go straight to the output.
//!
//! The pipeline gets the side-band, and the samples with an address that is new since their process
//! last mapped code. Only these have to be sorted and looked up.

use bytes::BytesMut;

use super::seen::{Salts, SeenAddresses};
use crate::format::Pid;
use crate::format::events::Events;
use crate::format::record::{Kind, Mode, Record};
use crate::format::sample::Sample;
use crate::format::side_band::SideBand;

/// Pids are hashed to this many slots. A collision is harmless: when one process maps code, the
/// addresses of the other count as new again too.
const PROCESS_SLOTS: usize = 1024;
const KERNEL_SLOT: usize = PROCESS_SLOTS;

/// How often the code of an address space has changed, and the time of the latest change.
#[derive(Clone, Copy, Default)]
struct CodeChanges {
    count: u64,
    latest: u64,
}

pub struct Prefilter {
    seen: SeenAddresses,
    /// Indexed by slot.
    changes: Vec<CodeChanges>,
    /// The process of the latest sample, and when its code or the kernel's code last changed.
    process: Option<(Pid, u64)>,
    salts: Salts,
    /// The newest timestamp so far.
    newest: u64,
    /// The value of `newest` at the last `FINISHED_ROUND`.
    newest_at_last_round: u64,
    /// A reader that has read all records so far would deliver the records up to this time, so
    /// their names must have been written.
    pub due: u64,
}

impl Default for Prefilter {
    fn default() -> Self {
        Self {
            seen: SeenAddresses::default(),
            changes: vec![CodeChanges::default(); PROCESS_SLOTS + 1],
            process: None,
            salts: Salts::default(),
            newest: 0,
            newest_at_last_round: 0,
            due: 0,
        }
    }
}

fn slot_of(pid: Pid) -> usize {
    pid.0 as usize % PROCESS_SLOTS
}

impl Prefilter {
    /// Scans about `len` bytes at the front of `records`, and copies the records that the
    /// symbolizer must see to `out`. Returns the number of bytes scanned. It stops at the end of a
    /// round, so that a failed write loses no more than one round.
    pub fn pass(
        &mut self,
        events: &Events,
        records: &[u8],
        len: usize,
        out: &mut BytesMut,
    ) -> usize {
        let mut done = 0;
        while let Some(record) = Record::first(&records[done..])
            && done < len
        {
            done += record.bytes().len();
            if record.kind() != Kind::SAMPLE {
                self.observe(events, record);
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
        // In a sample from before the last change, the same addresses may have been other code.
        let mut is_new = sample.time <= changed_at;
        if !is_new {
            self.seen.add(&self.salts, sample, false, |_, _, _| is_new = true);
        }
        is_new
    }

    /// Computes the salts of a process. Returns when its code or the kernel's code last changed.
    #[inline(never)]
    fn switch_process(&mut self, pid: Pid) -> u64 {
        let kernel = self.changes[KERNEL_SLOT];
        let own = self.changes[slot_of(pid)];
        self.salts = Salts::new(kernel.count, (pid, own.count));
        let changed_at = kernel.latest.max(own.latest);
        self.process = Some((pid, changed_at));
        changed_at
    }

    /// Takes in a record other than a sample, and counts any change of code that it reports.
    #[inline(never)]
    fn observe(&mut self, events: &Events, record: Record) {
        let time = events.time_of(record).unwrap_or(0);
        self.newest = self.newest.max(time);
        if record.kind() == Kind::FINISHED_ROUND {
            self.due = self.newest_at_last_round;
            self.newest_at_last_round = self.newest;
        }
        let slots = match SideBand::parse(record) {
            Some(SideBand::Mmap(map)) if map.mode == Mode::User => {
                slot_of(map.pid)..slot_of(map.pid) + usize::from(map.is_executable())
            }
            Some(SideBand::Fork(task)) if task.pid != task.parent_pid => {
                slot_of(task.pid)..slot_of(task.pid) + 1
            }
            Some(SideBand::Mmap(_) | SideBand::KernelSymbol(_)) => KERNEL_SLOT..KERNEL_SLOT + 1,
            // After a loss, samples of every process must pass: a sample is what makes the pipeline
            // have a stale process read from /proc again.
            None if record.kind() == Kind::LOST => 0..PROCESS_SLOTS,
            _ => return,
        };
        for changes in &mut self.changes[slots] {
            *changes = CodeChanges { count: changes.count + 1, latest: changes.latest.max(time) };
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
        let mut script = Script::default();
        let mut prefilter = Prefilter::default();
        let mut passes = |script: &mut Script| {
            let records = script.take();
            let mut out = BytesMut::new();
            assert_eq!(
                prefilter.pass(&script.header.events, &records, usize::MAX, &mut out),
                records.len()
            );
            Record::all(&out).filter(|record| record.kind() == Kind::SAMPLE).count()
        };
        let pid = FIRST_PID;
        let twice = [&[0x1100, 0x1200][..]; 2];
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
