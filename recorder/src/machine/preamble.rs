//! Writes the preamble of a file that starts in the middle of a recording: side-band records that
//! recreate the machine's state.

use bytes::BytesMut;

use super::{Machine, binaries};
use crate::format::Pid;
use crate::format::events::Events;
use crate::format::note::Note;
use crate::format::record::{Kind, Trailer, put_record};
use crate::format::side_band::{Comm, Encoder};

impl Machine {
    /// Writes the records that bring a reader to this state. They have no time, so they sort first.
    pub fn put_preamble(&self, events: &Events, out: &mut BytesMut) {
        let mut encoder = Encoder { out, attr: &events[0].attr, trailer: Trailer::default() };
        self.kernel.put(&self.symbols, &mut encoder);
        for (id, path) in self.cgroups.iter() {
            encoder.cgroup(id, path);
        }
        let mut threads: Vec<_> = self.tasks.threads().filter(|(tid, _)| tid.0 > 0).collect();
        threads.sort_by_key(|&(tid, thread)| (thread.pid, tid != thread.pid.main_thread(), tid));
        let mut described = Vec::new();
        let mut has_stale = false;
        for threads in threads.chunk_by(|a, b| a.1.pid == b.1.pid) {
            let pid = threads[0].1.pid;
            for &(tid, thread) in threads {
                if let Some(name) = thread.name() {
                    encoder.comm(&Comm { pid, tid, name: self.comm(name), exec: false });
                }
            }
            self.put_mappings(pid, &mut encoder);
            if self.tasks.is_stale(pid, self.tasks.process(pid)) {
                has_stale |= self.tasks.running(pid).is_some();
            } else {
                described.push(pid);
            }
        }
        // Recreate which processes are stale: a LOST record marks all, and a note clears each of
        // the others.
        if has_stale {
            encoder.lost_side_band(0);
            for pid in described {
                Note::Described { pid, since: 0, time: 0 }.put(out);
            }
        }
        put_record(out, Kind::FINISHED_INIT, 0, |_| {});
    }

    pub fn put_mappings(&self, pid: Pid, encoder: &mut Encoder) {
        let process = self.tasks.process(pid);
        // Mappings from before the last exec would only make the file larger.
        let is_current = |time| process.exec_time.is_none_or(|exec| time >= exec);
        for mapping in process.space.mappings().iter().filter(|mapping| is_current(mapping.time)) {
            let description = &self.symbols.dso(mapping.dso).description;
            encoder.mmap(&binaries::record_of(mapping, description, pid));
        }
    }
}
