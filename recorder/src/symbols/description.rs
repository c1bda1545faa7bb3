//! How a recording identifies a DSO, and a place in it.

use crate::format::Pid;
use crate::format::interpreted::Volume;
use crate::format::names::Subject;
use crate::format::side_band::BuildId;

/// Identifies a DSO: a binary, or anything else that contains sampled addresses. The id of a
/// forgotten DSO is not reused, so an outdated id finds nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DsoId(pub(super) u32);

impl DsoId {
    /// The DSO of addresses that no mapping covers.
    pub const UNKNOWN: Self = Self(0);
}

/// A position in a DSO. `offset` is a file offset, or an address if the DSO is not a file.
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
    /// Distinguishes the contents that one inode has had. See
    /// [`crate::format::side_band::FileIdentity::edition`].
    pub edition: u32,
}

/// What kind of thing a DSO is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    File {
        /// Only for a file that has no build id.
        inode: Option<Inode>,
    },
    Vdso {
        is_64_bit: bool,
    },
    /// The code that a JIT compiler generated in this process.
    Jit(Pid),
    /// Interpreted functions. They are shared by all processes.
    Interpreted(Volume),
    Kernel,
    Module {
        start: u64,
    },
    /// One function that the kernel generated. The DSO's path is the function's name.
    Generated {
        start: u64,
        len: u64,
    },
    /// Memory that has no symbols.
    Anonymous,
}

/// How a recording identifies a DSO. Mappings with equal descriptions share their symbols.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Description {
    pub path: Vec<u8>,
    pub origin: Origin,
    pub build_id: Option<BuildId>,
}

impl Description {
    /// The form in which notes refer to this DSO. `None` if the DSO has no symbols, or if
    /// the kernel's own records give its symbol.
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

    /// A key that is equal for the same build of a file, as far as that is known.
    pub fn build(&self) -> (Option<BuildId>, Option<Inode>) {
        (self.build_id, if let Origin::File { inode } = self.origin { inode } else { None })
    }

    /// The name that reports show, such as `libc.so.6` or `[ext4]`.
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
