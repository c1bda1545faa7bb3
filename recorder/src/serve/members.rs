//! Checks whether a local client belongs to a group of `--allow-group`.
//!
//! The kernel reports only the user who owns a socket, and no groups. So a client is a member if
//! that user's account is in the group, or if a process of that user has the socket open and was
//! given the group, as systemd can do for a service.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::format::Pid;
use crate::host::sockets::Owner;
use crate::host::{procfs, users};

/// How long the result for an account is cached.
const ACCOUNT_LIFETIME: Duration = Duration::from_secs(10);
const MAX_ACCOUNTS: usize = 1024;

pub struct GroupMembers {
    groups: Vec<u32>,
    /// For each user, whether the account is a member, and when that was looked up.
    accounts: HashMap<u32, (bool, Instant)>,
    /// The process that last passed the check. It is tried first, since a collector asks
    /// repeatedly.
    last_member: Option<Pid>,
}

impl GroupMembers {
    pub fn new(groups: Vec<u32>) -> Self {
        Self { groups, accounts: HashMap::default(), last_member: None }
    }

    /// May block, on a directory service such as LDAP or on /proc.
    pub fn contains(&mut self, client: Owner) -> bool {
        if self.contains_account(client.user) {
            return true;
        }
        let is_member = |&pid: &Pid| self.contains_process(pid, client);
        let found = self.last_member.filter(is_member);
        let found = found.or_else(|| procfs::processes().into_iter().find(is_member));
        self.last_member = found.or(self.last_member);
        found.is_some()
    }

    fn contains_account(&mut self, user: u32) -> bool {
        self.accounts.retain(|_, (_, since)| since.elapsed() < ACCOUNT_LIFETIME);
        if let Some(&(is_member, _)) = self.accounts.get(&user) {
            return is_member;
        }
        let is_member = users::groups_of(user).iter().any(|group| self.groups.contains(group));
        if self.accounts.len() < MAX_ACCOUNTS {
            self.accounts.insert(user, (is_member, Instant::now()));
        }
        is_member
    }

    /// Whether the process belongs to the client's user, is in an allowed group and has the
    /// client's socket open. The effective group does not count, since anyone can pass a socket to
    /// a set-group-id program.
    fn contains_process(&self, pid: Pid, client: Owner) -> bool {
        procfs::status(pid.main_thread()).is_some_and(|status| {
            let mut groups =
                status.effective.supplementary_groups.iter().chain([&status.real_group]);
            status.real_user == client.user
                && status.effective.user == client.user
                && groups.any(|group| self.groups.contains(group))
                && procfs::has_socket(pid, client.inode)
        })
    }
}
