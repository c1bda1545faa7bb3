//! The perf_event system calls.

#![expect(unsafe_code, reason = "system calls")]

use std::ops::AddAssign;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use perf_event_open_sys::bindings::{PERF_FLAG_FD_CLOEXEC, PERF_FLAG_PID_CGROUP, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};
use rustix::io::Errno;

use crate::format::Tid;
use crate::format::attr::Attr;
use crate::host::sys::check;

/// Whose activity an event watches.
#[derive(Clone, Copy, Debug)]
pub enum Subject<'a> {
    ThisThread,
    Thread(Tid),
    Cgroup(BorrowedFd<'a>),
    Everyone,
}

/// What an event has counted, its inherited copies included.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    pub count: u64,
    /// The part of the count that a tracepoint's event filter rejected.
    pub filtered: u64,
    /// The samples that were lost. 0 where the kernel does not count them.
    pub lost: u64,
    /// How long the event was enabled, and how long it actually had a counter.
    pub enabled_ns: u64,
    pub running_ns: u64,
}

impl AddAssign for Reading {
    fn add_assign(&mut self, other: Self) {
        self.count += other.count;
        self.filtered += other.filtered;
        self.lost += other.lost;
        self.enabled_ns += other.enabled_ns;
        self.running_ns += other.running_ns;
    }
}

#[derive(Debug)]
pub struct EventFd(OwnedFd);

impl From<EventFd> for OwnedFd {
    fn from(event: EventFd) -> Self {
        event.0
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl EventFd {
    #[cfg(test)]
    pub fn dev_null() -> Self {
        Self(std::fs::File::open("/dev/null").unwrap().into())
    }

    /// Without a `cpu`, the event follows its thread on every CPU.
    pub fn open(
        attr: &Attr,
        subject: Subject,
        cpu: impl Into<Option<u32>>,
        leader: Option<&Self>,
    ) -> Result<Self, Errno> {
        const { assert!(size_of::<Attr>() <= size_of::<perf_event_attr>()) };
        let mut raw = perf_event_attr::default();
        // SAFETY: an `Attr` is a prefix of `perf_event_attr`, and both are plain integers.
        unsafe { (&raw mut raw).cast::<Attr>().write(*attr) };
        raw.size = size_of::<Attr>() as u32;
        let (pid, flags) = match subject {
            Subject::ThisThread => (0, 0),
            Subject::Thread(tid) => (tid.0, 0),
            Subject::Cgroup(dir) => (dir.as_raw_fd(), PERF_FLAG_PID_CGROUP),
            Subject::Everyone => (-1, 0),
        };
        let leader = leader.map_or(-1, Self::raw);
        let flags = (flags | PERF_FLAG_FD_CLOEXEC).into();
        let cpu = cpu.into().map_or(-1, |cpu| cpu as i32);
        // SAFETY: `raw` is at least as large as its `size` says. The kernel checks the pointer to a
        // probe's path, and only reads from it.
        let fd = check(unsafe { perf_event_open(&mut raw, pid, cpu, leader, flags) })?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    fn raw(&self) -> i32 {
        self.0.as_raw_fd()
    }

    pub fn id(&self) -> Result<u64, Errno> {
        let mut id = 0;
        // SAFETY: the call writes one `u64`.
        check(unsafe { ioctls::ID(self.raw(), &mut id) }).map(|_| id)
    }

    pub fn set_enabled(&self, enabled: bool) -> Result<(), Errno> {
        let call = if enabled { ioctls::ENABLE } else { ioctls::DISABLE };
        // SAFETY: the argument is a plain number.
        check(unsafe { call(self.raw(), 0) }).map(drop)
    }

    /// Enables the event until it has taken one sample.
    pub fn enable_once(&self) -> Result<(), Errno> {
        // SAFETY: the argument is a plain number.
        check(unsafe { ioctls::REFRESH(self.raw(), 1) }).map(drop)
    }

    /// Sends the event's records to the ring of `owner`.
    pub fn write_to(&self, owner: &Self) -> Result<(), Errno> {
        // SAFETY: the argument is an open descriptor.
        check(unsafe { ioctls::SET_OUTPUT(self.raw(), owner.raw()) }).map(drop)
    }

    /// Sets a tracepoint's event filter, which hides the other hits from this event alone.
    pub fn set_filter(&self, text: &str) -> Result<(), Errno> {
        let text = std::ffi::CString::new(text).map_err(|_| Errno::INVAL)?;
        // SAFETY: the call only reads the string, which ends in a NUL.
        check(unsafe { ioctls::SET_FILTER(self.raw(), text.as_ptr().cast_mut()) }).map(drop)
    }

    pub fn attach(&self, program: BorrowedFd) -> Result<(), Errno> {
        // SAFETY: the argument is an open descriptor.
        check(unsafe { ioctls::SET_BPF(self.raw(), program.as_raw_fd() as u32) }).map(drop)
    }

    /// The event's `read_format` must have both times, and may have the lost count. A pinned event
    /// that lost its counter reads as zero.
    pub fn read(&self) -> Result<Reading, Errno> {
        let mut words = [0u64; 4];
        rustix::io::read(&self.0, zerocopy::IntoBytes::as_mut_bytes(&mut words))?;
        let [count, enabled_ns, running_ns, lost] = words;
        Ok(Reading { count, filtered: 0, lost, enabled_ns, running_ns })
    }
}
