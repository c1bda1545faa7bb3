//! Checks that a map or a dump was written by the process whose pid is in its name. Anyone can put
//! a file into /tmp, and a file can outlive its process until the pid is reused.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use crate::format::Pid;
use crate::host::{procfs, users};
use crate::symbols::identity::latest_write_ns;

/// What is known of the process that should have written a file.
#[derive(Clone, Copy, Debug, Default)]
pub struct Author {
    pub user: Option<u32>,
    /// The process's start time, by the wall clock. A file last written before then is not its own.
    pub started_ns: Option<u64>,
}

/// Why a file is not accepted as the process's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    /// The file belongs to this uid, which is neither the process's user nor root.
    OfAnotherUser(u32),
    /// The file belongs to this uid, and the process's user is unknown.
    OfUnconfirmedUser(u32),
    /// The file was last written before the process started.
    Stale,
}

impl Author {
    pub fn running(pid: Pid) -> Option<Self> {
        let user = procfs::status(pid.main_thread())?.effective.user;
        let started_ns = procfs::stat(pid.main_thread())?.started_ns();
        Some(Self { user: Some(user), started_ns: Some(started_ns) })
    }

    pub fn check(self, file: &Metadata) -> Result<(), Rejection> {
        self.check_owner_and_time(file.uid(), latest_write_ns(file))
    }

    fn check_owner_and_time(self, owner: u32, written_ns: u64) -> Result<(), Rejection> {
        if self.started_ns.is_some_and(|started| written_ns < started) {
            return Err(Rejection::Stale);
        }
        match self.user {
            Some(user) if owner == user || owner == 0 => Ok(()),
            Some(_) => Err(Rejection::OfAnotherUser(owner)),
            None if users::is_trusted(owner) => Ok(()),
            None => Err(Rejection::OfUnconfirmedUser(owner)),
        }
    }
}

impl Rejection {
    /// The rest of a sentence that starts with the file's name. It ends with the remedy.
    pub fn explanation(self) -> String {
        match self {
            Self::OfAnotherUser(owner) => format!(
                "belongs to user {owner}, and not to the process's user or root; remove it, and \
                 have the runtime write its own"
            ),
            Self::OfUnconfirmedUser(owner) => format!(
                "belongs to user {owner}, and the process has ended, so its own user is unknown; \
                 if the file is right, read the recording with --symfs /"
            ),
            Self::Stale => "is older than the process; have the runtime write it again".into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_must_belong_to_the_processs_user_or_root_and_be_no_older_than_the_process() {
        let known = Author { user: Some(54321), started_ns: Some(100) };
        let cases = [
            (known, 54321, 100, Ok(())),
            (known, 0, 101, Ok(())),
            (known, 54322, 101, Err(Rejection::OfAnotherUser(54322))),
            (known, 54321, 99, Err(Rejection::Stale)),
            (known, 0, 99, Err(Rejection::Stale)),
            (Author::default(), 0, 0, Ok(())),
            (Author::default(), 54321, 0, Err(Rejection::OfUnconfirmedUser(54321))),
        ];
        for (author, owner, written_ns, expected) in cases {
            assert_eq!(
                author.check_owner_and_time(owner, written_ns),
                expected,
                "{owner} {written_ns}"
            );
        }
    }
}
