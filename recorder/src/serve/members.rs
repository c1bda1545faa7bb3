//! Tells whether a local client belongs to a group of `--allow-group`.
//!
//! The kernel knows only the user of a socket. So that user counts as a member if the account is
//! one, or if the process that has the socket was given the group, as systemd can do for a service.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::format::Pid;
use crate::host::sockets::Owner;
use crate::host::{procfs, users};

/// A change of an account's groups shows after this long at most.
const ACCOUNT_LIFETIME: Duration = Duration::from_secs(10);
const MAX_ACCOUNTS: usize = 1024;

pub struct Members {
    groups: Vec<u32>,
    /// For each user, whether the account is a member, and when that was looked up.
    accounts: HashMap<u32, (bool, Instant)>,
    /// A collector asks again and again, so its process is tried before all the others.
    last_member: Option<Pid>,
}

impl Members {
    pub fn new(groups: Vec<u32>) -> Self {
        Self { groups, accounts: HashMap::default(), last_member: None }
    }

    /// It may block, on a directory service or on /proc.
    pub fn include(&mut self, client: Owner) -> bool {
        if self.include_account(client.user) {
            return true;
        }
        let is_member = |&pid: &Pid| self.include_process(pid, client);
        let found = self.last_member.filter(is_member);
        let found = found.or_else(|| procfs::processes().into_iter().find(is_member));
        self.last_member = found.or(self.last_member);
        found.is_some()
    }

    fn include_account(&mut self, user: u32) -> bool {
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

    /// The effective group does not count: anyone can hand a socket to a set-group-id program.
    fn include_process(&self, pid: Pid, client: Owner) -> bool {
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
