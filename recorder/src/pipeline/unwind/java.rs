//! Keeps the JVMs that are being read, within a bound on their number and their memory.

use std::fs::File;
use std::io::ErrorKind;

use foldhash::HashMap;
use log::warn;

use crate::format::Pid;
use crate::format::interpreted::Link;
use crate::format::note::Cut;
use crate::format::record::Mode;
use crate::host::privileges::remedy;
use crate::interpreter::ProcessMemory;
use crate::interpreter::java::{Failure, Jvm, SUPPORTED_VERSIONS};
use crate::machine::{MappedJvm, ThreadView};
use crate::symbols::Origin;
use crate::symbols::unwind::{Caller, Frame, GeneratedCode, Memory};

const MAX_JVMS: usize = 256;
/// For the caches of all JVMs. javac's take a third of that.
const MAX_BYTES: usize = 48 << 20;
/// A JVM without a sample for this long is closed.
const IDLE_NS: u64 = 60_000_000_000;
/// One that could not be read is tried again after this long, since it may have been starting.
const RETRY_NS: u64 = 50_000_000;

struct Known {
    /// What tells it from a later program with its pid.
    identity: (u64, Option<u64>),
    jvm: Option<Jvm>,
    next_try: u64,
    last_use: u64,
}

#[derive(Default)]
pub struct Jvms {
    known: HashMap<Pid, Known>,
    /// How many bytes the caches may have grown by since they were added up.
    growth: usize,
    now: u64,
    has_warned_of_access: bool,
    has_warned_of_version: bool,
}

impl Jvms {
    pub fn evict(&mut self, now: u64) {
        self.now = self.now.max(now);
        self.known.retain(|_, known| self.now - known.last_use < IDLE_NS);
    }

    /// An error has the time after which to try again.
    fn open(&mut self, pid: Pid, mapped: &MappedJvm) -> Result<Jvm, u64> {
        let memory = File::open(format!("/proc/{}/mem", pid.0)).map_err(|error| {
            if error.kind() != ErrorKind::PermissionDenied {
                return self.now + RETRY_NS;
            }
            if !std::mem::replace(&mut self.has_warned_of_access, true) {
                warn!(
                    "the Java frames of process {} are out of reach; {}",
                    pid.0,
                    remedy("CAP_SYS_PTRACE")
                );
            }
            u64::MAX
        })?;
        Jvm::open(Box::new(ProcessMemory(memory)), &mapped.exports, mapped.anchor).map_err(|failure| {
            let Failure::Unsupported(version) = failure else { return self.now + RETRY_NS };
            if !std::mem::replace(&mut self.has_warned_of_version, true) {
                warn!("the frames of Java {version} cannot be read, so its stacks have only native ones; recorder reads {SUPPORTED_VERSIONS}");
            }
            u64::MAX
        })
    }

    fn get(&mut self, thread: &ThreadView) -> Option<&mut Jvm> {
        let (pid, mapped) = (thread.pid, thread.process.jvm.as_ref()?);
        let identity = (mapped.anchor, thread.process.exec_time);
        let known = self.known.get(&pid).filter(|known| known.identity == identity);
        if known.is_none_or(|known| known.jvm.is_none() && known.next_try <= self.now) {
            let has_failed = known.is_some();
            if self.known.len() == MAX_JVMS {
                let oldest = *self.known.iter().min_by_key(|it| it.1.last_use)?.0;
                self.known.remove(&oldest);
            }
            let opened = self.open(pid, mapped);
            // The second failure in a row is followed by a longer pause.
            let next_try = opened
                .as_ref()
                .err()
                .map_or(0, |time| time.saturating_add(u64::from(has_failed) * 100 * RETRY_NS));
            self.known.insert(pid, Known { identity, jvm: opened.ok(), next_try, last_use: 0 });
        }
        let known = self.known.get_mut(&pid)?;
        known.last_use = self.now;
        known.jvm.as_mut()
    }

    /// Empties the caches of the largest JVM, if all together are too large.
    fn keep_within_bound(&mut self) {
        if self.growth < MAX_BYTES / 16 {
            return;
        }
        self.growth = 0;
        let mut jvms = Vec::from_iter(self.known.values_mut().filter_map(|it| it.jvm.as_mut()));
        jvms.sort_by_key(|jvm| jvm.bytes());
        let mut total = 0;
        for jvm in jvms {
            total += jvm.bytes();
            if total > MAX_BYTES {
                jvm.clear_caches();
            }
        }
    }
}

/// Steps over the Java frames of one stack, and collects their names.
pub struct JavaFrames<'a> {
    pub jvms: &'a mut Jvms,
    pub thread: &'a ThreadView<'a>,
    pub time: u64,
    pub links: &'a mut Vec<Link>,
}

impl GeneratedCode for JavaFrames<'_> {
    fn caller(&mut self, frame: &Frame, memory: &Memory) -> Option<Result<Caller, Cut>> {
        let Self { jvms, thread, time, links } = self;
        thread.process.jvm.as_ref()?;
        let origin = |address| {
            let mapping = thread.mapping(Mode::User, address).filter(|it| it.is_executable())?;
            Some(thread.machine.symbols.dso(mapping.dso).description.origin)
        };
        let is_native = |address| matches!(origin(address), Some(Origin::File { .. }));
        (!is_native(frame.address)).then_some(())?;
        jvms.now = jvms.now.max(*time);
        jvms.keep_within_bound();
        let jvm = jvms.get(thread)?;
        jvm.advance_to(*time);
        let before = jvm.bytes();
        let caller = jvm.step(frame, memory, &is_native, links);
        let growth = jvm.bytes().saturating_sub(before);
        jvms.growth += growth;
        caller
    }
}
