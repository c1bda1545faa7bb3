//! What a mapping's record says of the thing that is mapped, and the way back to such a record.

use foldhash::HashMap;

use super::Process;
use super::space::Mapping;
use crate::format::Pid;
use crate::format::features::Binary;
use crate::format::record::Mode;
use crate::format::side_band::{BuildId, FileIdentity, Mmap};
use crate::symbols::{Description, Inode, Origin};

const NOT_FILES: [&[u8]; 7] =
    [b"//anon", b"/dev/zero", b"/anon_hugepage", b"[anon", b"[stack", b"[heap]", b"/SYSV"];

/// While recording, the memory for the descriptions of all that is mapped. Past the first, only
/// ordinary mappings get one, so that a process cannot crowd the others out.
const AMPLE_BYTES: usize = 24 << 20;
const MAX_BYTES: usize = 48 << 20;
const ORDINARY_PATH_BYTES: usize = 256;
const ORDINARY_MAPPINGS: usize = 1024;

/// Whether a process's mapping may get a description that brings them all to so many bytes.
pub fn has_room(bytes: usize, map: &Mmap, process: &Process) -> bool {
    let is_ordinary =
        map.path.len() <= ORDINARY_PATH_BYTES && process.space.mappings().len() < ORDINARY_MAPPINGS;
    bytes <= if is_ordinary { MAX_BYTES } else { AMPLE_BYTES }
}

/// The build ids that the header lists, for recordings whose mappings have none.
#[derive(Default)]
pub struct BuildIds {
    by_path: HashMap<Vec<u8>, BuildId>,
    /// How many of the header's entries that covers.
    seen: usize,
}

impl BuildIds {
    pub fn learn(&mut self, listed: &[Binary]) {
        let new = listed.iter().skip(std::mem::replace(&mut self.seen, listed.len()));
        self.by_path.extend(new.map(|binary| (binary.path.clone(), binary.build_id)));
    }

    pub fn of(&self, path: &[u8]) -> Option<BuildId> {
        self.by_path.get(path).copied()
    }
}

pub fn is_anonymous(map: &Mmap) -> bool {
    NOT_FILES.iter().any(|prefix| map.path.starts_with(prefix))
}

/// Also returns the mapping's bias.
pub fn describe(map: &Mmap, pid: Pid, listed: Option<&BuildIds>) -> (Description, u64) {
    let build_id = map.identity.build_id().or_else(|| listed?.of(map.path));
    let is_anonymous = is_anonymous(map);
    let file_bias = map.start.wrapping_sub(map.file_offset);
    let (path, origin, bias) = match map.identity {
        _ if is_anonymous && map.is_executable() => {
            (format!("/tmp/perf-{}.map", pid.0).into(), Origin::Jit(pid), 0)
        }
        _ if is_anonymous => (map.path.into(), Origin::Anonymous, 0),
        _ if map.path == b"[vdso]" => {
            (map.path.into(), Origin::Vdso { is_64_bit: map.start > u32::MAX.into() }, map.start)
        }
        _ if map.path.starts_with(b"[") => (map.path.into(), Origin::Anonymous, file_bias),
        FileIdentity::Inode { major, minor, inode: number @ 1.., .. } if build_id.is_none() => (
            map.path.into(),
            Origin::File {
                inode: Some(Inode { major, minor, number, edition: map.identity.edition() }),
            },
            file_bias,
        ),
        _ => (map.path.into(), Origin::File { inode: None }, file_bias),
    };
    (Description { path, origin, build_id }, bias)
}

/// The record that gives a process this mapping.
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
