//! Finds out which new threads have inherited another thread's events.
//!
//! The kernel does not report that. So dummy events, called witnesses, are opened just before and
//! just after the real ones, and are inherited in the same way. Each writes a record when its
//! thread gets a CPU. A thread that has the later witness has all the real events, and one that
//! lacks the earlier witness has none.
//!
//! A root is a thread that events were opened on directly.

use bytes::BytesMut;
use foldhash::{HashMap, HashSet};
use rustix::io::Errno;

use crate::format::Tid;
use crate::format::attr::{Attr, Flags, SampleType, pmu, software};
use crate::format::record::{Kind, Record};
use crate::format::side_band::SideBand;
use crate::perf::event::{EventFd, Subject};
use crate::perf::rings::Rings;

/// An upper bound on the size of a witness's record.
const RECORD_BYTES: usize = 128;

/// Whether a witness was opened before or after the real events.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Side {
    Before,
    After,
}

/// What the witnesses' records have shown since the rings were last read.
#[derive(Default)]
pub struct Observations {
    /// The roots whose events must be reopened: some thread may have inherited only a part of them,
    /// or the root itself had already inherited the same events.
    pub to_reopen: HashSet<Tid>,
    /// The threads that have started another task. Known only while forks are watched.
    pub parents: Vec<Tid>,
    /// Whether a ring was full, so that records may be missing.
    pub is_incomplete: bool,
}

/// The open witnesses. They write to the side-band rings, which are not in use yet.
#[derive(Default)]
pub struct Witnesses {
    by_root: HashMap<Tid, Vec<EventFd>>,
    by_id: HashMap<u64, (Tid, Side)>,
    /// Maps each thread that has inherited all of a root's events to that root.
    inheritors: HashMap<Tid, Tid>,
    fork_watchers: Vec<EventFd>,
    records: BytesMut,
}

fn open(rings: &Rings, subject: Subject, flags: Flags) -> Result<Vec<EventFd>, Errno> {
    let on_each_cpu = rings.side_band.iter().map(|side_band| {
        let ring = &side_band.ring;
        let attr = Attr {
            sample_type: SampleType::TID | SampleType::IDENTIFIER,
            flags: flags | Flags::EXCLUDE_KERNEL | Flags::SAMPLE_ID_ALL | Flags::USE_CLOCKID,
            clock_id: ring.clock.0,
            ..Attr::new(pmu::SOFTWARE, software::DUMMY)
        };
        let event = EventFd::open(&attr, subject, ring.cpu, None)?;
        event.write_to(&ring.owner).map(|()| event)
    });
    on_each_cpu.collect()
}

impl Witnesses {
    /// Asks for a FORK record for every fork on the host, if we are allowed to.
    pub fn watch_forks(&mut self, rings: &Rings) {
        self.fork_watchers = open(rings, Subject::Everyone, Flags::TASK).unwrap_or_default();
    }

    pub fn watches_forks(&self) -> bool {
        !self.fork_watchers.is_empty()
    }

    pub fn add(&mut self, root: Tid, side: Side, rings: &Rings) -> Result<(), Errno> {
        for event in open(rings, Subject::Thread(root), Flags::INHERIT | Flags::CONTEXT_SWITCH)? {
            self.by_id.insert(event.id()?, (root, side));
            self.by_root.entry(root).or_default().push(event);
        }
        Ok(())
    }

    pub fn are_on(&self, root: Tid) -> bool {
        self.by_root.contains_key(&root)
    }

    pub fn are_any(&self) -> bool {
        !self.by_root.is_empty()
    }

    pub fn remove(&mut self, roots: &HashSet<Tid>) {
        self.by_root.retain(|root, _| !roots.contains(root));
        self.by_id.retain(|_, (root, _)| !roots.contains(root));
        self.inheritors.retain(|_, root| !roots.contains(root));
    }

    /// Whether a thread has shown that it inherited all events.
    pub fn has_inherited_all(&self, tid: Tid) -> bool {
        self.inheritors.contains_key(&tid)
    }

    pub fn read_rings(&mut self, rings: &mut Rings) -> Observations {
        let mut observed = Observations::default();
        let mut suspects = Vec::new();
        // A thread writes its two records together, but a drain can fall between them. So a thread
        // that has shown only the earlier witness gets one more drain to show the later one.
        loop {
            self.records.clear();
            for side_band in &mut rings.side_band {
                if side_band.ring.drain(&mut self.records).is_some_and(|room| room < RECORD_BYTES) {
                    observed.is_incomplete = true;
                }
            }
            let earlier = std::mem::take(&mut suspects);
            self.read_records(&mut observed, &mut suspects);
            let is_partial = |(tid, root): &(Tid, Tid)| self.inheritors.get(tid) != Some(root);
            observed.to_reopen.extend(earlier.into_iter().filter(is_partial).map(|(_, root)| root));
            suspects
                .retain(|suspect| is_partial(suspect) && !observed.to_reopen.contains(&suspect.1));
            if suspects.is_empty() {
                return observed;
            }
        }
    }

    /// Each thread that has a root's earlier witness is added to `suspects`, with that root.
    fn read_records(&mut self, observed: &mut Observations, suspects: &mut Vec<(Tid, Tid)>) {
        for record in Record::all(&self.records) {
            if let Some(SideBand::Fork(task)) = SideBand::parse(record) {
                observed.parents.push(task.parent_tid);
            } else if record.kind() == Kind::SWITCH
                && let (Some(task), Some(id)) = (record.word(0), record.word(1))
                && let (tid, Some(&(root, side))) = (Tid((task >> 32) as i32), self.by_id.get(&id))
                && tid != root
            {
                match side {
                    Side::Before => suspects.push((tid, root)),
                    Side::After => _ = self.inheritors.insert(tid, root),
                }
                // This thread is a root, but had inherited the events too, so it has them twice.
                if self.by_root.contains_key(&tid) {
                    observed.to_reopen.insert(tid);
                }
            }
        }
    }
}
