//! Converts an MMAP record to the [`Description`] of its DSO, and back.

use foldhash::HashMap;

use super::Process;
use super::space::Mapping;
use crate::format::Pid;
use crate::format::features::Binary;
use crate::format::record::Mode;
use crate::format::side_band::{BuildId, FileIdentity, Mmap};
use crate::symbols::{Description, Inode, Origin};

/// The path prefixes of mappings that no real file backs.
const NOT_FILES: [&[u8]; 7] =
    [b"//anon", b"/dev/zero", b"/anon_hugepage", b"[anon", b"[stack", b"[heap]", b"/SYSV"];

/// While recording, the memory limit for the descriptions of all DSOs. Above it, only ordinary
/// mappings get a new DSO, so that one process cannot crowd the others out.
const SOFT_LIMIT_BYTES: usize = 24 << 20;
/// The same limit for ordinary mappings.
const HARD_LIMIT_BYTES: usize = 48 << 20;
/// A mapping is ordinary if its path and its process's number of mappings are within these limits.
const ORDINARY_PATH_BYTES: usize = 256;
const ORDINARY_MAPPINGS: usize = 1024;

/// Whether a mapping may get a new DSO, if all descriptions would then take `bytes`.
pub fn has_room(bytes: usize, map: &Mmap, process: &Process) -> bool {
    let is_ordinary =
        map.path.len() <= ORDINARY_PATH_BYTES && process.space.mappings().len() < ORDINARY_MAPPINGS;
    bytes <= if is_ordinary { HARD_LIMIT_BYTES } else { SOFT_LIMIT_BYTES }
}

/// The build ids that the header lists, for recordings whose mappings have none.
#[derive(Default)]
pub struct BuildIds {
    by_path: HashMap<Vec<u8>, BuildId>,
    /// How many of the header's entries are already in `by_path`.
    seen: usize,
}

impl BuildIds {
    pub fn learn(&mut self, listed: &[Binary]) {
        let new = listed.iter().skip(self.seen);
        self.seen = listed.len();
        self.by_path.extend(new.map(|binary| (binary.path.clone(), binary.build_id)));
    }

    pub fn of(&self, path: &[u8]) -> Option<BuildId> {
        self.by_path.get(path).copied()
    }
}

pub fn is_anonymous(map: &Mmap) -> bool {
    NOT_FILES.iter().any(|prefix| map.path.starts_with(prefix))
}

/// Returns the description of the mapped DSO, and the mapping's [`Mapping::bias`]. `listed`
/// supplies the build id if the record has none.
pub fn describe(map: &Mmap, pid: Pid, listed: Option<&BuildIds>) -> (Description, u64) {
    let build_id = map.identity.build_id().or_else(|| listed?.of(map.path));
    let is_anonymous = is_anonymous(map);
    let file_bias = map.start.wrapping_sub(map.file_offset);
    let (path, origin, bias) = if is_anonymous && map.is_executable() {
        (format!("/tmp/perf-{}.map", pid.0).into(), Origin::Jit(pid), 0)
    } else if is_anonymous {
        (map.path.into(), Origin::Anonymous, 0)
    } else if map.path == b"[vdso]" {
        (map.path.into(), Origin::Vdso { is_64_bit: map.start > u32::MAX.into() }, map.start)
    } else if map.path.starts_with(b"[") {
        (map.path.into(), Origin::Anonymous, file_bias)
    } else {
        let inode = match map.identity {
            FileIdentity::Inode { major, minor, inode: number @ 1.., .. } if build_id.is_none() => {
                Some(Inode { major, minor, number, edition: map.identity.edition() })
            }
            _ => None,
        };
        (map.path.into(), Origin::File { inode }, file_bias)
    };
    (Description { path, origin, build_id }, bias)
}

/// The inverse of [`describe`]: builds the MMAP record for a mapping.
pub fn record_of<'a>(mapping: &Mapping, description: &'a Description, pid: Pid) -> Mmap<'a> {
    let identity = match (description.build_id, description.origin) {
        (Some(id), _) => FileIdentity::Build(id),
        (None, Origin::File { inode: Some(Inode { major, minor, number, edition }) }) => {
            FileIdentity::Inode {
                major,
                minor,
                inode: number,
                generation: u64::from(edition) << 32,
            }
        }
        _ => FileIdentity::UNKNOWN,
    };
    Mmap {
        mode: Mode::User,
        pid,
        tid: pid.main_thread(),
        start: mapping.start,
        len: mapping.end - mapping.start,
        file_offset: mapping.start.wrapping_sub(mapping.bias),
        identity,
        protection: mapping.protection,
        flags: mapping.flags,
        path: if matches!(description.origin, Origin::Jit(_)) {
            NOT_FILES[0]
        } else {
            &description.path
        },
    }
}
