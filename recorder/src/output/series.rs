//! Files that are named after the moment they were finished, of which only the latest are kept.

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

const NAME_RESOLUTION: Duration = Duration::from_millis(10);

pub struct Series {
    pub path: PathBuf,
    pub header: Header,
    /// The notes that every file starts with.
    opening: BytesMut,
    compression: Option<i32>,
    max_files: Option<usize>,
    kept: VecDeque<(PathBuf, Fingerprint)>,
    last_moment: SystemTime,
}

/// Tells a file from another that has taken its name, and perhaps its inode.
#[derive(PartialEq, Eq)]
struct Fingerprint {
    inode: u64,
    len: u64,
    modified: Option<SystemTime>,
}

impl Fingerprint {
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
            kept: VecDeque::new(),
            last_moment: SystemTime::UNIX_EPOCH,
        }
    }

    /// `PATH.YYYYMMDDHHMMSScc`, in UTC. Names rise, and none is in use.
    pub fn next_name(&mut self) -> PathBuf {
        loop {
            self.last_moment = SystemTime::now().max(self.last_moment + NAME_RESOLUTION);
            let moment = jiff::Timestamp::try_from(self.last_moment).unwrap_or_default();
            let name =
                self.path.with_added_extension(moment.strftime("%Y%m%d%H%M%S%2f").to_string());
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

    /// What a file begins with if its first record comes after all that `machine` has seen.
    pub fn preamble(&self, machine: &Machine) -> BytesMut {
        let mut out = self.opening.clone();
        machine.put_preamble(&self.header.events, &mut out);
        out
    }

    /// Takes note of a file that was just finished, and removes the oldest if there are now too
    /// many. One that someone has moved, replaced or changed is not ours to remove.
    pub fn retain(&mut self, path: &Path) {
        let Some(max_files) = self.max_files else { return };
        self.kept.extend(Fingerprint::of(path).map(|fingerprint| (path.into(), fingerprint)));
        for (oldest, fingerprint) in self.kept.drain(..self.kept.len().saturating_sub(max_files)) {
            if Fingerprint::of(&oldest) == Some(fingerprint)
                && let Err(error) = std::fs::remove_file(&oldest)
            {
                warn!("cannot remove {}: {error}", oldest.display());
            }
        }
    }
}

/// Finishes a file while the recording goes on.
pub fn finish_excerpt(mut file: OutputFile) -> Result<Written> {
    let mut notes = BytesMut::new();
    Note::Excerpt.put(&mut notes);
    Note::End.put(&mut notes);
    file.write(&notes)?;
    file.close()
}
