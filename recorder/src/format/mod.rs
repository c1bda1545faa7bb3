//! The perf.data format: its records, attrs and features, and how they are read, sorted and
//! written.
//!
//! Files, pipes and live rings are all read through these stages:
//!
//! ```text
//! bytes -> framer -> (byte swap, decompression) -> sorter -> decoder -> visitor
//! ```
//!
//! A record or a sample is a borrowed view into one of the framer's reused blocks. The records of a
//! big-endian recording are swapped before they are sorted, so later stages see only the host's
//! byte order.
//!
//! Nothing here depends on the running kernel, the command line or the async runtime.

pub mod attr;
pub mod calls;
mod cursor;
mod decode;
mod deferred;
pub mod encoding;
pub mod event_kind;
pub mod event_name;
pub mod events;
pub mod features;
pub mod filter_changes;
mod framer;
mod header;
pub mod heap;
pub mod interpreted;
pub mod labels;
mod late_names;
pub mod ledger;
mod live;
pub mod merged;
pub mod names;
pub mod note;
mod order;
mod reader;
pub mod record;
mod reservation;
pub mod sample;
pub mod side_band;
pub mod stack_copy;
mod stream;
mod swap;
pub mod tracing;
pub mod writer;

pub use cursor::{Cursor, until_nul};
pub use decode::{Summary, Visitor};
pub use header::Header;
pub use live::LiveStream;
pub use reader::Reader;

/// A process id, as the recorder's pid namespace numbers it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Pid(pub i32);

/// A thread id, as the recorder's pid namespace numbers it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tid(pub i32);

impl Pid {
    /// The owner of kernel mappings, and the pid of a sample that has none.
    pub const NONE: Self = Self(-1);

    /// The pid of recorder itself.
    pub fn own() -> Self {
        Self(std::process::id() as i32)
    }

    pub fn main_thread(self) -> Tid {
        Tid(self.0)
    }
}

/// Why a file cannot be opened at all. Damage after the header ends the reading with a warning
/// instead.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("it is empty; make a recording with `recorder record`")]
    Empty,
    #[error("it is not a perf.data recording; make one with `recorder record`")]
    NotARecording,
    #[error("its header is damaged ({0}), so no record can be decoded; record again")]
    Damaged(&'static str),
    #[error("it has more than {limit} {what}, which is the limit; split the recording")]
    TooMany { what: &'static str, limit: usize },
    #[error("only pipe-mode recordings (`record -o -`) can be streamed; name the file with -i")]
    NeedsSeeking,
}
