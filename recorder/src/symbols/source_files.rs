//! Reads the text of source lines, from the recording or from files.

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
/// A reserved uid and gid that owns no files. `nobody` is not used, since it often does own some.
const UNPRIVILEGED_ID: u32 = 65533;

#[derive(Default)]
struct SourceFile {
    text: Vec<u8>,
    newlines: Vec<u32>,
}

/// A cache of source files.
#[derive(Default)]
pub struct SourceFiles {
    /// If set, a file is only read if one of these users is allowed to read it.
    readers: Option<Vec<Credentials>>,
    /// The paths of the files that none of `readers` may read.
    pub withheld: BTreeSet<String>,
    files: HashMap<(DsoId, String), SourceFile>,
    bytes: usize,
}

impl SourceFiles {
    /// For source text that will be given to others. A binary's debug information can refer to any
    /// file, so root only reads files that the user who ran sudo, or any user, could read.
    pub fn for_sharing() -> Self {
        let readers = || {
            let anyone = Credentials {
                user: UNPRIVILEGED_ID,
                group: UNPRIVILEGED_ID,
                supplementary_groups: Vec::new(),
            };
            let invoker = users::sudo_user().filter(|&user| user != 0).map(|user| Credentials {
                user,
                group: users::sudo_group().unwrap_or(UNPRIVILEGED_ID),
                supplementary_groups: users::groups_of(user),
            });
            invoker.into_iter().chain([anyone]).collect()
        };
        Self { readers: rustix::process::geteuid().is_root().then(readers), ..Self::default() }
    }

    /// The text of a line, without surrounding whitespace. Empty if it is not available.
    pub fn text<'a>(&'a mut self, symbols: &'a Symbols, dso: DsoId, line: &SourceLine) -> &'a [u8] {
        if let Some(text) = symbols.embedded(dso).and_then(|it| it.source(line)) {
            return text;
        }
        if self.bytes > MAX_OPEN_SOURCE_BYTES {
            self.files = HashMap::default();
            self.bytes = 0;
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

/// Opens a file with the credentials of `reader`. The kernel checks the permissions, so access
/// control lists apply too.
fn open_as(reader: &Credentials, path: &Path) -> io::Result<File> {
    // A relative path, or one through /proc/self, could bypass directories that `reader` may not
    // enter.
    let path = path.canonicalize()?;
    let file = reader.act(|| open_regular(&path))?;
    // The contents of files in /proc and /sys depend on who reads them.
    if matches!(fstatfs(&file)?.f_type, libc::PROC_SUPER_MAGIC | libc::SYSFS_MAGIC) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Ok(file)
}
