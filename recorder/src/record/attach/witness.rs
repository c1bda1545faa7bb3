//! Finds out which new threads have inherited another's events. The kernel does not tell, so idle
//! events are opened just before and just after the real ones, and are inherited as those are. Each
//! writes a record when its thread gets a CPU. A thread that has the later has all the real ones,
//! and one that lacks the earlier has none.

use bytes::BytesMut;
use foldhash::{HashMap, HashSet};
use rustix::io::Errno;

use crate::format::Tid;
use crate::format::attr::{Attr, Flags, SampleType, pmu, software};
use crate::format::record::{Kind, Record};
use crate::format::side_band::SideBand;
use crate::perf::event::{EventFd, Subject};
use crate::perf::rings::Rings;

/// More than any record of a witness takes.
const RECORD_BYTES: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Side {
    Before,
    After,
}

/// What the rings have told since they were last read. A root is a thread that events were opened on.
#[derive(Default)]
pub struct News {
    /// The roots of which some thread has only a part of the events, or may have.
    pub spoilt: HashSet<Tid>,
    /// The threads that started another, as far as that is watched.
    pub parents: Vec<Tid>,
    /// Whether a ring was full.
    pub is_incomplete: bool,
}

/// They borrow the side-band's rings, which are not yet in use.
#[derive(Default)]
pub struct Witnesses {
    by_root: HashMap<Tid, Vec<EventFd>>,
    by_id: HashMap<u64, (Tid, Side)>,
    /// For each thread but a root, the root whose events it has.
    heirs: HashMap<Tid, Tid>,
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
    /// Has every fork on the machine be told of, where that is allowed.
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
        self.heirs.retain(|_, root| !roots.contains(root));
    }

    /// Whether a thread has shown that it inherited all events.
    pub fn mark_described(&self, tid: Tid) -> bool {
        self.heirs.contains_key(&tid)
    }

    pub fn hear(&mut self, rings: &mut Rings) -> News {
        let (mut news, mut suspects) = (News::default(), Vec::new());
        // A thread's two records come at once, but a drain can fall between them.
        loop {
            self.records.clear();
            for side_band in &mut rings.side_band {
                if side_band.ring.drain(&mut self.records).is_some_and(|room| room < RECORD_BYTES) {
                    news.is_incomplete = true;
                }
            }
            let earlier = std::mem::take(&mut suspects);
            self.read_records(&mut news, &mut suspects);
            let is_partial = |(tid, root): &(Tid, Tid)| self.heirs.get(tid) != Some(root);
            news.spoilt.extend(earlier.into_iter().filter(is_partial).map(|(_, root)| root));
            suspects.retain(|suspect| is_partial(suspect) && !news.spoilt.contains(&suspect.1));
            if suspects.is_empty() {
                return news;
            }
        }
    }

    /// `suspects` gets each thread that has the earlier witness of a root, with that root.
    fn read_records(&mut self, news: &mut News, suspects: &mut Vec<(Tid, Tid)>) {
        for record in Record::all(&self.records) {
            if let Some(SideBand::Fork(task)) = SideBand::parse(record) {
                news.parents.push(task.parent_tid);
            } else if record.kind() == Kind::SWITCH
                && let (Some(task), Some(id)) = (record.word(0), record.word(1))
                && let (tid, Some(&(root, side))) = (Tid((task >> 32) as i32), self.by_id.get(&id))
                && tid != root
            {
                match side {
                    Side::Before => suspects.push((tid, root)),
                    Side::After => _ = self.heirs.insert(tid, root),
                }
                // It had inherited what it was also given.
                news.spoilt.extend(self.by_root.contains_key(&tid).then_some(tid));
            }
        }
    }
}
