//! Decides which processes to read from /proc again, after side-band records were lost or because
//! the pipeline asks.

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

/// How long the rings may be left alone.
const SLICE: Duration = Duration::from_millis(2);
/// While losses go on, reading /proc takes about one part in this many of the time.
const RESTRAINT: u32 = 10;

pub struct Recovery {
    questions: Receiver<Pid>,
    pending: BTreeSet<Pid>,
    /// Whether records were lost since the whole scope was last taken up.
    has_new_loss: bool,
    /// The work since then.
    spent: Duration,
    last_pass: Instant,
}

impl Recovery {
    pub fn new() -> (Self, Sender<Pid>) {
        let (asker, questions) = channel();
        let (pending, spent, last_pass) = (BTreeSet::new(), Duration::ZERO, Instant::now());
        (Self { questions, pending, has_new_loss: false, spent, last_pass }, asker)
    }

    pub fn note_loss(&mut self) {
        self.has_new_loss = true;
    }

    /// Whether another slice could be done at once.
    pub fn is_busy(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Describes some of the processes that are due. Returns the notes that vouch for them, which
    /// hold only if no record was lost meanwhile.
    pub fn describe_some(
        &mut self,
        processes: &mut Processes,
        event: &Event,
        clock: Clock,
        out: &mut BytesMut,
    ) -> Vec<Note<'static>> {
        self.pending.extend(self.questions.try_iter());
        if self.pending.is_empty() && !self.has_new_loss {
            return Vec::new();
        }
        let began = Instant::now();
        if self.has_new_loss && self.last_pass.elapsed() >= self.spent * RESTRAINT {
            (self.has_new_loss, self.spent, self.last_pass) = (false, Duration::ZERO, began);
            self.pending.extend(processes.rescan(clock.now_ns()));
        }
        let (mut describer, mut notes) = (Describer::new(&event.attr), Vec::new());
        while let Some(pid) = self.pending.pop_first() {
            // What /proc shows is from some later moment. The kernel's records of the changes in
            // between come after these, so the state is right again once the reading is over.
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
        notes
    }
}
