//! Files that are named after the moment they were finished, of which only the latest are kept.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use bytes::BytesMut;
use log::{info, warn};

use super::{FileSink, Output, Sink, Written};
use crate::format::Header;
use crate::format::note::Note;
use crate::text::byte_size;

const NAME_RESOLUTION: Duration = Duration::from_millis(10);

pub struct Series {
    pub path: PathBuf,
    pub header: Header,
    compression: Option<i32>,
    max_files: Option<usize>,
    kept: VecDeque<PathBuf>,
    last_moment: SystemTime,
}

impl Series {
    pub fn new(
        path: PathBuf,
        header: Header,
        compression: Option<i32>,
        max_files: Option<usize>,
    ) -> Self {
        Self {
            path,
            header,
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
            let text = humantime::format_rfc3339_millis(self.last_moment).to_string();
            let name = self.path.with_added_extension(
                text.chars().filter(char::is_ascii_digit).take(16).collect::<String>(),
            );
            if name.symlink_metadata().is_err() {
                return name;
            }
        }
    }

    /// Starts a file that will have the name `path` once it is published.
    pub fn start(&self, path: PathBuf) -> Result<(Output, Box<FileSink>)> {
        let (output, destination) = Output::prepare(&path)?;
        Ok((
            output,
            Box::new(FileSink::new(path, destination, self.header.clone(), self.compression)?),
        ))
    }

    /// Takes note of a finished file, and removes the oldest if there are now too many.
    pub fn add(&mut self, written: &Written) {
        info!("wrote {} ({})", written.path.display(), byte_size(written.bytes));
        self.retain(written.path.clone());
    }

    pub fn retain(&mut self, path: PathBuf) {
        let Some(max_files) = self.max_files else { return };
        self.kept.push_back(path);
        for oldest in self.kept.drain(..self.kept.len().saturating_sub(max_files)) {
            if let Err(error) = std::fs::remove_file(&oldest)
                .or_else(|error| if oldest.exists() { Err(error) } else { Ok(()) })
            {
                warn!("cannot remove {}: {error}", oldest.display());
            }
        }
    }
}

/// Finishes a file while the recording goes on.
pub fn finish_excerpt(mut sink: Box<FileSink>) -> Result<Written> {
    let mut notes = BytesMut::new();
    [Note::Excerpt, Note::End].into_iter().for_each(|note| note.put(&mut notes));
    sink.write(&notes)?;
    sink.finish()
}
