//! The member processes of a target that is not the whole machine.

use foldhash::{HashMap, HashSet};

use crate::format::{Pid, Tid};
use crate::host::procfs::{self, ProcessTree};
use crate::plan::options::{Target, Tasks};

#[derive(Default)]
pub struct Family {
    /// Each member, with a time at which it is known to have existed. A FORK for its pid after that
    /// time belongs to another process.
    members: HashMap<Pid, u64>,
    /// Whether the members' new children are members too.
    pub inherits: bool,
    /// The threads that `-t` names.
    single_threads: Vec<Tid>,
    /// The processes of which only `single_threads` are recorded.
    pub partly_recorded: HashSet<Pid>,
    /// Children that existed before the recording began, and are not recorded.
    left_out: Vec<Pid>,
    /// Members that had ended at the last check. Their last records may still be in a ring.
    ended: Vec<Pid>,
    /// How many members were alive when all were last checked.
    alive_at_last_check: usize,
}

impl Family {
    /// Finds the target's present members in /proc.
    pub fn list(target: &Target, command: Option<Pid>, mut left_out: Vec<Pid>) -> Self {
        let mut lister = target.lister(command);
        let members = lister.processes();
        let whole = lister.whole_processes();
        let single_threads = match &target.tasks {
            Tasks::Running { threads, .. } => threads.clone(),
            _ => Vec::new(),
        };
        let of_threads = single_threads.iter().filter_map(|&tid| procfs::status(tid));
        let partly_recorded =
            HashSet::from_iter(of_threads.map(|it| it.process).filter(|pid| !whole.contains(pid)));
        // Neither `-u` nor `-t` includes the children that exist already.
        let roots = match target.tasks {
            Tasks::OfUser(_) => members.clone(),
            _ => Vec::from_iter(partly_recorded.iter().copied()),
        };
        if target.inherit && !roots.is_empty() {
            left_out.extend(ProcessTree::default().descendants(&roots, &members));
        }
        Self { single_threads, partly_recorded, left_out, ..Self::of(members, target.inherit) }
    }

    pub fn of(members: Vec<Pid>, inherits: bool) -> Self {
        let members = members.into_iter().map(|pid| (pid, 0)).collect();
        Self { members, inherits, ..Self::default() }
    }

    pub fn contains(&self, pid: Pid) -> bool {
        self.members.contains_key(&pid)
    }

    /// Whether a FORK at `time` created the present member `pid`, which was then added before its
    /// FORK record was read.
    pub fn was_known_at(&self, pid: Pid, time: u64) -> bool {
        self.members.get(&pid).is_some_and(|&existed_at| time <= existed_at)
    }

    pub fn iter(&self) -> impl Iterator<Item = Pid> {
        self.members.keys().copied()
    }

    pub fn members(&self) -> Vec<Pid> {
        let mut members = Vec::from_iter(self.iter());
        members.sort_unstable();
        members
    }

    /// Adds a process by its FORK record, and forgets any earlier process with that pid.
    pub fn add_forked(&mut self, pid: Pid, time: u64) {
        self.ended.retain(|&ended| ended != pid);
        self.left_out.retain(|&left_out| left_out != pid);
        self.partly_recorded.remove(&pid);
        self.members.insert(pid, time);
    }

    /// Adds a process whose FORK record was not seen, and that existed at `time`.
    pub fn add_found(&mut self, pid: Pid, time: u64) {
        self.members.insert(pid, time);
    }

    /// Returns whether the process was a member.
    pub fn remove(&mut self, pid: Pid) -> bool {
        self.members.remove(&pid).is_some()
    }

    /// The members' descendants, as /proc shows them, that are not members yet.
    pub fn find_unknown_children(&mut self) -> Vec<Pid> {
        // EXIT records may have been lost too, so the next check covers every member.
        self.alive_at_last_check = 0;
        if !self.inherits {
            return Vec::new();
        }
        let mut found =
            Vec::from_iter(self.single_threads.iter().flat_map(|&tid| procfs::children(tid)));
        found.retain(|pid| !self.left_out.contains(pid) && *pid != Pid::own());
        let whole = self.iter().filter(|pid| !self.partly_recorded.contains(pid));
        let roots = Vec::from_iter(whole.chain(found.iter().copied()));
        found.extend(ProcessTree::default().descendants(&roots, &self.left_out));
        found.retain(|&pid| !self.contains(pid));
        found
    }

    /// Removes the members that had ended by the previous call, and remembers `ended`, the members
    /// that have ended since, for the next call.
    ///
    /// Whenever the set has doubled, every member is checked with `has_ended`. That adds to `ended`
    /// the members whose EXIT record never came.
    pub fn remove_ended(&mut self, ended: &mut Vec<Pid>, has_ended: impl Fn(Pid) -> bool) {
        for pid in self.ended.drain(..) {
            self.members.remove(&pid);
        }
        if self.members.len() > 2 * self.alive_at_last_check {
            *ended = self.iter().filter(|&pid| has_ended(pid)).collect();
            self.alive_at_last_check = self.members.len() - ended.len();
        }
        self.ended.clone_from(ended);
    }
}
