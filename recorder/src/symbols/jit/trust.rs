//! Whether a map or a dump was written by the process that it is named for. Anyone can put one into
//! /tmp, and one outlives its process until the pid comes round again.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use crate::format::Pid;
use crate::host::{procfs, users};
use crate::symbols::identity::latest_write_ns;

/// What is known of the process.
#[derive(Clone, Copy, Debug, Default)]
pub struct Author {
    pub user: Option<u32>,
    /// By the wall clock. None of its files was last written before then.
    pub started_ns: Option<u64>,
}

/// Why a file is not taken for the process's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distrust {
    OfAnotherUser(u32),
    /// It is this user's, and whose the process was cannot be told.
    OfUnconfirmedUser(u32),
    Stale,
}

impl Author {
    pub fn running(pid: Pid) -> Option<Self> {
        let user = procfs::status(pid.main_thread())?.effective.user;
        let started_ns = procfs::stat(pid.main_thread())?.started_ns();
        Some(Self { user: Some(user), started_ns: Some(started_ns) })
    }

    pub fn check(self, file: &Metadata) -> Result<(), Distrust> {
        self.check_facts(file.uid(), latest_write_ns(file))
    }

    fn check_facts(self, owner: u32, written_ns: u64) -> Result<(), Distrust> {
        if self.started_ns.is_some_and(|started| written_ns < started) {
            return Err(Distrust::Stale);
        }
        match self.user {
            Some(user) if owner == user || owner == 0 => Ok(()),
            Some(_) => Err(Distrust::OfAnotherUser(owner)),
            None if users::is_trusted(owner) => Ok(()),
            None => Err(Distrust::OfUnconfirmedUser(owner)),
        }
    }
}

impl Distrust {
    /// It follows the file's name in a sentence, and ends with the remedy.
    pub fn explanation(self) -> String {
        match self {
            Self::OfAnotherUser(owner) => format!(
                "belongs to user {owner}, and not to the process's user or root; remove it, and \
                 have the runtime write its own"
            ),
            Self::OfUnconfirmedUser(owner) => format!(
                "belongs to user {owner}, and the process has gone without saying whose it was; if \
                 the file is right, read the recording with --symfs /"
            ),
            Self::Stale => "is older than the process; have the runtime write it again".into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_must_be_of_the_processs_user_or_root_and_no_older_than_it() {
        let known = Author { user: Some(54321), started_ns: Some(100) };
        let cases = [
            (known, 54321, 100, Ok(())),
            (known, 0, 101, Ok(())),
            (known, 54322, 101, Err(Distrust::OfAnotherUser(54322))),
            (known, 54321, 99, Err(Distrust::Stale)),
            (known, 0, 99, Err(Distrust::Stale)),
            (Author::default(), 0, 0, Ok(())),
            (Author::default(), 54321, 0, Err(Distrust::OfUnconfirmedUser(54321))),
        ];
        for (author, owner, written_ns, expected) in cases {
            assert_eq!(author.check_facts(owner, written_ns), expected, "{owner} {written_ns}");
        }
    }
}
