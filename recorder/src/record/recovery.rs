//! Reads processes from /proc again, after side-band records were lost or because the pipeline
//! asks.
//!
//! A loss makes every process stale. The target's processes are then read again, a few between
//! drains, as is any other stale process that the pipeline meets. A note marks each as described,
//! unless more records were lost meanwhile.

use std::collections::BTreeSet;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use bytes::BytesMut;

use super::describe::Describer;
use crate::format::Pid;
use crate::format::events::Event;
use crate::format::note::Note;
use crate::format::side_band::Encoder;
use crate::host::clock::Clock;
use crate::target::Processes;

/// The longest time to spend reading /proc between two drains.
const SLICE: Duration = Duration::from_millis(2);
/// While losses continue, a new pass over all processes starts only after this many times the work
/// of the last one. That limits reading /proc to about a tenth of the time.
const PAUSE_FACTOR: u32 = 10;

pub struct Recovery {
    /// The processes that the pipeline has asked for.
    describe_requests: Receiver<Pid>,
    pending: BTreeSet<Pid>,
    /// Whether records were lost since the last pass over all processes began.
    has_new_loss: bool,
    /// Whether some of those were of the target.
    has_new_target_loss: bool,
    /// Whether that pass was for a loss of the target's. A pass for bystanders alone does not delay
    /// the next one for the target.
    is_pass_for_target: bool,
    /// Whether records of the target were lost, and that has not been made up for yet.
    is_target_stale: bool,
    /// The time spent reading /proc since that pass began.
    spent: Duration,
    last_pass: Instant,
}

impl Recovery {
    pub fn new() -> (Self, Sender<Pid>) {
        let (sender, describe_requests) = channel();
        let recovery = Self {
            describe_requests,
            pending: BTreeSet::new(),
            has_new_loss: false,
            has_new_target_loss: false,
            is_pass_for_target: false,
            is_target_stale: false,
            spent: Duration::ZERO,
            last_pass: Instant::now(),
        };
        (recovery, sender)
    }

    pub fn note_loss(&mut self, is_of_target: bool) {
        self.has_new_loss = true;
        self.has_new_target_loss |= is_of_target;
        self.is_target_stale |= is_of_target;
    }

    pub fn is_target_stale(&self) -> bool {
        self.is_target_stale
    }

    pub fn request(&mut self, processes: Vec<Pid>) {
        self.pending.extend(processes);
    }

    /// Whether more processes are waiting to be read.
    pub fn is_busy(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Describes pending processes for at most about [`SLICE`]. Returns the notes that mark them as
    /// described, which are valid only if no side-band record was lost meanwhile.
    pub fn describe_some(
        &mut self,
        processes: &mut Processes,
        event: &Event,
        clock: Clock,
        out: &mut BytesMut,
    ) -> Vec<Note<'static>> {
        self.pending.extend(self.describe_requests.try_iter());
        if self.pending.is_empty() && !self.has_new_loss {
            return Vec::new();
        }
        let began = Instant::now();
        let has_paused = self.last_pass.elapsed() >= self.spent * PAUSE_FACTOR;
        if self.has_new_loss && has_paused || self.has_new_target_loss && !self.is_pass_for_target {
            self.has_new_loss = false;
            self.is_pass_for_target = std::mem::take(&mut self.has_new_target_loss);
            self.spent = Duration::ZERO;
            self.last_pass = began;
            self.pending.extend(processes.rescan(clock.now_ns()));
        }
        let mut describer = Describer::new(&event.attr);
        let mut notes = Vec::new();
        while let Some(pid) = self.pending.pop_first() {
            // /proc shows the state at some moment after `since`. The kernel's records of any
            // changes in between sort after ours, so the state is correct again once the read is
            // over.
            let since = clock.now_ns();
            let mut encoder = Encoder { out, attr: &event.attr, trailer: event.trailer(since) };
            if describer.process_again(pid, &mut encoder) {
                let time = clock.now_ns();
                notes.push(Note::Described { pid, since, time });
                processes.note_described(pid, time);
            }
            if began.elapsed() >= SLICE {
                break;
            }
        }
        self.spent += began.elapsed();
        self.is_target_stale &= self.has_new_target_loss || self.is_busy();
        notes
    }
}
