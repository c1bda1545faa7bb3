//! The text of source lines, from the recording or from files.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use foldhash::HashMap;
use rustix::fs::fstatfs;

use super::image::open_regular;
use super::{DsoId, SourceLine, Symbols};
use crate::host::users::{self, Credentials};

const MAX_SOURCE_BYTES: u64 = 32 << 20;
const MAX_OPEN_SOURCE_BYTES: usize = 64 << 20;
const MAX_WITHHELD: usize = 1024;
/// A user and group that are reserved and own nothing, where `nobody` often does.
const STRANGER: u32 = 65533;

#[derive(Default)]
struct SourceFile {
    text: Vec<u8>,
    newlines: Vec<u32>,
}

#[derive(Default)]
pub struct SourceFiles {
    /// If a file is taken only when one of these could read it.
    readers: Option<Vec<Credentials>>,
    /// The paths of the files that none of them could.
    pub withheld: BTreeSet<String>,
    files: HashMap<(DsoId, String), SourceFile>,
    bytes: usize,
}

impl SourceFiles {
    /// For text that is passed on. A binary's debug information can name any file, so root takes
    /// only those that anyone could read, or else the user who ran sudo.
    pub fn for_sharing() -> Self {
        let readers = || {
            let stranger =
                Credentials { user: STRANGER, group: STRANGER, supplementary_groups: Vec::new() };
            let invoker = users::sudo_user().filter(|&user| user != 0).map(|user| Credentials {
                user,
                group: users::sudo_group().unwrap_or(STRANGER),
                supplementary_groups: users::groups_of(user),
            });
            invoker.into_iter().chain([stranger]).collect()
        };
        Self { readers: rustix::process::geteuid().is_root().then(readers), ..Self::default() }
    }

    /// Without the space around it. Empty if it cannot be had.
    pub fn text<'a>(&'a mut self, symbols: &'a Symbols, dso: DsoId, line: &SourceLine) -> &'a [u8] {
        if let Some(text) = symbols.embedded(dso).and_then(|it| it.source(line)) {
            return text;
        }
        if self.bytes > MAX_OPEN_SOURCE_BYTES {
            (self.files, self.bytes) = (HashMap::default(), 0);
        }
        let SourceFile { text, newlines } =
            self.files.entry((dso, line.file.clone())).or_insert_with(|| {
                let build_id = symbols.dso(dso).description.build_id;
                let file = symbols.sources.source(&line.file, build_id, |path| {
                    let file = open_regular(path).ok()?;
                    let Some(readers) = &self.readers else { return Some(file) };
                    let file = readers.iter().find_map(|reader| open_as(reader, path).ok());
                    if file.is_none() && self.withheld.len() < MAX_WITHHELD {
                        self.withheld.insert(line.file.clone());
                    }
                    file
                });
                let mut text = Vec::new();
                if let Some(file) = file {
                    let _ = file.take(MAX_SOURCE_BYTES).read_to_end(&mut text);
                }
                let newlines =
                    Vec::from_iter(memchr::memchr_iter(b'\n', &text).map(|at| at as u32));
                self.bytes += line.file.len() + text.len() + size_of_val(&newlines[..]);
                SourceFile { text, newlines }
            });
        let after =
            |count: usize| newlines.get(count - 1).map_or(text.len(), |&at| at as usize + 1);
        match line.line as usize {
            0 => &[],
            1 => text[..after(1)].trim_ascii(),
            number => text[after(number - 1)..after(number)].trim_ascii(),
        }
    }
}

/// The kernel decides, so access control lists count too.
fn open_as(reader: &Credentials, path: &Path) -> io::Result<File> {
    // A relative path, or one through /proc/self, would start behind folders that are closed.
    let path = path.canonicalize()?;
    let file = reader.act(|| open_regular(&path))?;
    // What such a file holds depends on who reads it.
    if matches!(fstatfs(&file)?.f_type, libc::PROC_SUPER_MAGIC | libc::SYSFS_MAGIC) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Ok(file)
}
