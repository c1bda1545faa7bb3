//! What a recording says of the things that addresses fall in.

use crate::format::Pid;
use crate::format::interpreted::Volume;
use crate::format::names::Subject;
use crate::format::side_band::BuildId;

/// A binary, or something else that addresses fall in. The id of one that is forgotten is not
/// given to another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DsoId(pub(super) u32);

impl DsoId {
    /// Where addresses fall that nothing maps.
    pub const UNKNOWN: Self = Self(0);
}

/// A position in a DSO: an offset into a file, or for anything else an address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Place {
    pub dso: DsoId,
    pub offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Inode {
    pub major: u32,
    pub minor: u32,
    pub number: u64,
    /// See [`crate::format::side_band::FileIdentity::edition`].
    pub edition: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    File {
        /// Only for a file that has no build id.
        inode: Option<Inode>,
    },
    Vdso {
        is_64_bit: bool,
    },
    Jit(Pid),
    /// The functions of an interpreter, in whatever process.
    Interpreted(Volume),
    Kernel,
    Module {
        start: u64,
    },
    /// One function that the kernel generated, named as the DSO is.
    Generated {
        start: u64,
        len: u64,
    },
    /// Memory that has no symbols.
    Anonymous,
}

/// What a recording says of a DSO. Mappings with equal descriptions share their symbols.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Description {
    pub path: Vec<u8>,
    pub origin: Origin,
    pub build_id: Option<BuildId>,
}

impl Description {
    /// As notes refer to it. `None` for what has no names, or has them in the kernel's own records.
    pub fn subject(&self) -> Option<Subject<'_>> {
        let (kind, numbers) = match self.origin {
            Origin::File { inode: None } => (1, [0; 3]),
            Origin::File { inode: Some(Inode { major, minor, number, edition }) } => {
                (2, [u64::from(major) << 32 | u64::from(minor), number, edition.into()])
            }
            Origin::Vdso { is_64_bit } => (3, [is_64_bit.into(), 0, 0]),
            Origin::Jit(pid) => (4, [pid.0 as u64, 0, 0]),
            Origin::Kernel => (5, [0; 3]),
            Origin::Module { start } => (6, [start, 0, 0]),
            Origin::Interpreted(volume) => (7, [volume.into(), 0, 0]),
            Origin::Generated { .. } | Origin::Anonymous => return None,
        };
        Some(Subject { kind, numbers, build_id: self.build_id, path: &self.path })
    }

    pub(super) fn of_subject(subject: &Subject) -> Option<Self> {
        let [first, number, edition] = subject.numbers;
        let (major, minor, edition) = ((first >> 32) as u32, first as u32, edition as u32);
        let origin = match subject.kind {
            1 => Origin::File { inode: None },
            2 => Origin::File { inode: Some(Inode { major, minor, number, edition }) },
            3 => Origin::Vdso { is_64_bit: first != 0 },
            4 => Origin::Jit(Pid(first as i32)),
            5 => Origin::Kernel,
            6 => Origin::Module { start: first },
            7 => Origin::Interpreted(first as Volume),
            _ => return None,
        };
        Some(Self { path: subject.path.into(), origin, build_id: subject.build_id })
    }

    /// Equal for equal builds of a file, as far as that can be told.
    pub fn build(&self) -> (Option<BuildId>, Option<Inode>) {
        (self.build_id, if let Origin::File { inode } = self.origin { inode } else { None })
    }

    /// As reports show it: `libc.so.6`, `[ext4]`.
    pub(super) fn short_name(&self) -> Vec<u8> {
        let file_name = self
            .path
            .rsplit(|&byte| byte == b'/')
            .find(|part| !part.is_empty())
            .unwrap_or_default();
        match (self.origin, memchr::memmem::rfind(file_name, b".ko")) {
            (Origin::Jit(pid), _) => format!("[JIT] tid {}", pid.0).into(),
            (Origin::Module { .. }, Some(len)) => {
                let name =
                    file_name[..len].iter().map(|&byte| if byte == b'-' { b'_' } else { byte });
                [b'['].into_iter().chain(name).chain([b']']).collect()
            }
            _ => file_name.into(),
        }
    }
}
