//! Picks a target's records out of a side-band that tells of every process.

use bytes::BytesMut;
use foldhash::HashSet;

use crate::format::Pid;
use crate::format::events::Events;
use crate::format::record::Record;
use crate::format::side_band::SideBand;

pub struct Members {
    processes: HashSet<Pid>,
    takes_children: bool,
    /// Any process can be a waker. Members then only tell when the target has ended.
    pub passes_strangers: bool,
    /// The records that are yet to be judged.
    pub heard: BytesMut,
    /// Those that had ended at the last look. Their last records may still be on their way.
    ended: Vec<Pid>,
    /// How many were left after that.
    survivors: usize,
}

impl Members {
    pub fn new(takes_children: bool, passes_strangers: bool) -> Self {
        let (processes, heard) = (HashSet::default(), BytesMut::new());
        Self { processes, takes_children, passes_strangers, heard, ended: Vec::new(), survivors: 0 }
    }

    pub fn add(&mut self, pid: Pid) {
        self.processes.insert(pid);
    }

    /// Moves the members' records to `out`. The rings have given all from before `complete`. The
    /// FORK that leads to a later one may still be in another ring, so a stranger's waits.
    pub fn sift(&mut self, events: &Events, complete: u64, out: &mut BytesMut) {
        let heard = self.heard.split();
        let timed = Record::all(&heard).map(|record| (events.time_of(record).unwrap_or(0), record));
        let mut records: Vec<_> = timed.collect();
        records.sort_by_key(|&(time, _)| time);
        for (time, record) in records {
            if self.owner(record).is_none_or(|pid| self.processes.contains(&pid)) {
                out.extend_from_slice(record.bytes());
            } else if time >= complete {
                self.heard.extend_from_slice(record.bytes());
            } else if self.passes_strangers {
                out.extend_from_slice(record.bytes());
            }
        }
    }

    /// Follows forks too. `None` for a record that is of no process.
    fn owner(&mut self, record: Record) -> Option<Pid> {
        Some(match SideBand::parse(record)? {
            SideBand::Fork(task) if task.pid != task.parent_pid => {
                self.ended.retain(|&pid| pid != task.pid);
                if self.takes_children && self.processes.contains(&task.parent_pid) {
                    self.processes.insert(task.pid);
                } else {
                    self.processes.remove(&task.pid);
                }
                task.pid
            }
            SideBand::Fork(task) | SideBand::Exit(task) => task.pid,
            SideBand::Mmap(map) => map.pid,
            SideBand::Comm(comm) => comm.pid,
            SideBand::KernelSymbol(_) | SideBand::Cgroup { .. } => return None,
        })
    }

    /// Forgets those that have ended, once they may be half of all. A drain must come between calls.
    pub fn prune(&mut self, has_ended: impl Fn(Pid) -> bool) {
        for pid in self.ended.drain(..) {
            self.processes.remove(&pid);
        }
        if self.processes.len() > 2 * self.survivors {
            self.ended.extend(self.processes.iter().filter(|&&pid| has_ended(pid)));
            self.survivors = self.processes.len() - self.ended.len();
        }
    }

    pub fn all(&self) -> impl Iterator<Item = Pid> {
        self.processes.iter().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::synthetic::Script;

    /// The pid of each record that is let through.
    fn sift(members: &mut Members, script: &mut Script, complete: u64) -> Vec<i32> {
        let mut out = BytesMut::new();
        members.heard.extend_from_slice(&script.take());
        members.sift(&script.header.events, complete, &mut out);
        let of_processes = Record::all(&out).filter(|record| record.kind().is_kernel());
        of_processes.map(|record| record.word(0).unwrap() as i32).collect()
    }

    #[test]
    fn a_child_is_a_member_whichever_ring_is_read_first_and_its_id_is_not_for_ever() {
        let (members, script) = (&mut Members::new(true, false), &mut Script::default());
        members.add(Pid(1));
        script
            .at(20)
            .rename(2, "child", true)
            .at(10)
            .fork(1, 2)
            .fork(7, 8)
            .rename(8, "other", true);
        assert_eq!(sift(members, script, 100), [2, 2]);
        script.at(210).rename(3, "late", true);
        assert!(sift(members, script, 200).is_empty());
        script.at(205).fork(2, 3).at(220).exit(2).fork(7, 2).rename(2, "stranger", true);
        assert_eq!(sift(members, script, 300), [3, 3, 2]);
        assert!(members.heard.is_empty());
    }

    #[test]
    fn ended_members_are_forgotten_after_their_last_records() {
        let (members, script) = (&mut Members::new(true, false), &mut Script::default());
        (1..100).for_each(|pid| members.add(Pid(pid)));
        members.prune(|pid| pid != Pid(1));
        assert_eq!(sift(members, script.exit(5), 100), [5]);
        members.prune(|_| false);
        assert_eq!(Vec::from_iter(members.all()), [Pid(1)]);
    }
}
