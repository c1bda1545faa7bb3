//! A series of parts or snapshots. Each file has a timestamp in its name, and with
//! `--switch-max-files` only the latest files are kept.

use std::collections::VecDeque;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use bytes::BytesMut;
use log::warn;

use super::{Draft, Output, OutputFile, Written};
use crate::format::Header;
use crate::format::note::Note;
use crate::machine::Machine;

/// The timestamp in a file name counts hundredths of a second.
const NAME_RESOLUTION: Duration = Duration::from_millis(10);

pub struct Series {
    pub path: PathBuf,
    pub header: Header,
    /// The notes that every file starts with.
    opening: BytesMut,
    compression: Option<i32>,
    max_files: Option<usize>,
    /// The finished files, oldest first. Only tracked if there is a `max_files`.
    finished: VecDeque<(PathBuf, FileIdentity)>,
    /// The timestamp in the latest name.
    last_timestamp: SystemTime,
}

/// Distinguishes a file from a later file that has reused its name, and perhaps its inode.
#[derive(PartialEq, Eq)]
struct FileIdentity {
    inode: u64,
    len: u64,
    modified: Option<SystemTime>,
}

impl FileIdentity {
    fn of(path: &Path) -> Option<Self> {
        let file = path.symlink_metadata().ok()?;
        Some(Self { inode: file.ino(), len: file.len(), modified: file.modified().ok() })
    }
}

impl Series {
    pub fn new(
        path: PathBuf,
        header: Header,
        opening: BytesMut,
        compression: Option<i32>,
        max_files: Option<usize>,
    ) -> Self {
        Self {
            path,
            header,
            opening,
            compression,
            max_files,
            finished: VecDeque::new(),
            last_timestamp: SystemTime::UNIX_EPOCH,
        }
    }

    /// Returns an unused name `PATH.YYYYMMDDHHMMSScc`, in UTC, that sorts after all earlier names.
    pub fn next_name(&mut self) -> PathBuf {
        loop {
            self.last_timestamp = SystemTime::now().max(self.last_timestamp + NAME_RESOLUTION);
            let timestamp = jiff::Timestamp::try_from(self.last_timestamp).unwrap_or_default();
            let name =
                self.path.with_added_extension(timestamp.strftime("%Y%m%d%H%M%S%2f").to_string());
            if name.symlink_metadata().is_err() {
                return name;
            }
        }
    }

    /// Starts a file that will have the name `path` once it is published.
    pub fn start(&self, path: PathBuf) -> Result<(Draft, OutputFile)> {
        let (draft, destination) = Draft::prepare(&path)?;
        Ok((draft, OutputFile::new(path, destination, self.header.clone(), self.compression)?))
    }

    /// The records that a new file starts with: the opening notes, and the state of `machine`.
    pub fn preamble(&self, machine: &Machine) -> BytesMut {
        let mut out = self.opening.clone();
        machine.put_preamble(&self.header.events, &mut out);
        out
    }

    /// Adds a file that was just finished, and removes the oldest files if there are now too many.
    /// A file that someone has moved, replaced or changed is not removed.
    pub fn add_finished(&mut self, path: &Path) {
        let Some(max_files) = self.max_files else { return };
        if let Some(identity) = FileIdentity::of(path) {
            self.finished.push_back((path.into(), identity));
        }
        for (oldest, identity) in
            self.finished.drain(..self.finished.len().saturating_sub(max_files))
        {
            if FileIdentity::of(&oldest) == Some(identity)
                && let Err(error) = std::fs::remove_file(&oldest)
            {
                warn!("cannot remove {}: {error}", oldest.display());
            }
        }
    }
}

/// Finishes a file that has only some of the recording, and adds the notes that say so.
pub fn finish_excerpt(mut file: OutputFile) -> Result<Written> {
    let mut notes = BytesMut::new();
    Note::Excerpt.put(&mut notes);
    Note::End.put(&mut notes);
    file.write(&notes)?;
    file.close()
}
