//! Samples that come with just the records that they need. At a low rate, that is a small part of
//! the side-band.
//!
//! A `FINISHED_INIT` record starts an excerpt. Its reader then forgets all mappings, and doubts each
//! process until a note vouches for it.

use bytes::BytesMut;
use foldhash::{HashMap, HashSet};

use super::space::{Mapping, Space};
use super::{CommId, Machine, ThreadView, binaries};
use crate::format::attr::{Attr, SampleType};
use crate::format::interpreted::is_interpreted;
use crate::format::note::Note;
use crate::format::record::{Kind, Mode, Trailer, put_record};
use crate::format::sample::Sample;
use crate::format::side_band::{Comm, Encoder};
use crate::format::{Pid, Tid};
use crate::symbols::Sources;

pub struct Excerpt {
    /// Of the first event.
    attr: Attr,
    told: Option<Told>,
}

/// What the reader has.
#[derive(Default)]
struct Told {
    threads: HashMap<Tid, (Pid, CommId)>,
    spaces: HashMap<Pid, Space>,
    certain: HashSet<Pid>,
    has_kernel_text: bool,
    kernel_extras: Space,
    cgroups: HashSet<u64>,
}

/// The reader has something that is no longer so, and that no record takes back.
struct Outdated;

impl Excerpt {
    pub fn new(attr: Attr) -> Self {
        Self { attr, told: None }
    }

    pub fn start_anew(&mut self) {
        self.told = None;
    }

    /// Writes what the reader lacks to understand the sample.
    pub fn introduce(&mut self, machine: &mut Machine, sample: &Sample, out: &mut BytesMut) {
        let thread = machine.view(sample.pid, sample.tid);
        let mut encoder = Encoder { out, attr: &self.attr, trailer: Trailer::default() };
        while self.told.as_mut().is_none_or(|told| told.add(&thread, sample, &mut encoder).is_err())
        {
            put_record(encoder.out, Kind::FINISHED_INIT, 0, |_| {});
            self.told = Some(Told::default());
        }
    }
}

/// The mapping at an address, if `told` had to be given it.
fn news<'a>(
    told: &mut Space,
    actual: &'a Space,
    address: u64,
) -> Result<Option<&'a Mapping>, Outdated> {
    match actual.find(address) {
        found if found == told.find(address) => Ok(None),
        Some(mapping) => {
            told.insert(*mapping);
            Ok(Some(mapping))
        }
        None => Err(Outdated),
    }
}

impl Told {
    fn add(
        &mut self,
        thread: &ThreadView,
        sample: &Sample,
        encoder: &mut Encoder,
    ) -> Result<(), Outdated> {
        let ThreadView { machine, pid, .. } = *thread;
        let own = thread.is_named.then_some((sample.tid, thread.comm));
        let main = machine.process_name(pid).map(|name| (pid.main_thread(), name));
        for (tid, name) in main.into_iter().chain(own) {
            match self.threads.insert(tid, (pid, name)) {
                Some((other, _)) if other != pid => return Err(Outdated),
                Some((_, known)) if known == name => {}
                _ => encoder.comm(&Comm { pid, tid, name: machine.comm(name), exec: false }),
            }
        }
        for (mode, address) in sample.frames().chain([(sample.mode(), sample.ip)]) {
            self.add_address(thread, mode, address, encoder)?;
        }
        let is_known = main.or(own).is_some()
            || self.spaces.get(&pid).is_some_and(|it| !it.mappings().is_empty());
        if thread.is_stale() && self.certain.contains(&pid) {
            return Err(Outdated);
        } else if !thread.is_stale() && is_known && self.certain.insert(pid) {
            Note::Described { pid, since: 0, time: 0 }.put(encoder.out);
        }
        if sample.attr.samples(SampleType::CGROUP)
            && let Some(id) = sample.details().map(|details| details.cgroup)
            && let Some(path) = machine.cgroups.path(id)
            && self.cgroups.insert(id)
        {
            encoder.cgroup(id, path);
        }
        Ok(())
    }

    fn add_address(
        &mut self,
        thread: &ThreadView,
        mode: Mode,
        address: u64,
        encoder: &mut Encoder,
    ) -> Result<(), Outdated> {
        let Machine { kernel, symbols, .. } = thread.machine;
        if mode == Mode::Kernel {
            let text = kernel
                .text
                .as_ref()
                .filter(|_| !std::mem::replace(&mut self.has_kernel_text, true));
            for mapping in
                text.into_iter().chain(news(&mut self.kernel_extras, &kernel.extras, address)?)
            {
                super::kernel::put_mapping(mapping, symbols, encoder);
            }
        } else if mode == Mode::User && !is_interpreted(address) {
            let told = self.spaces.entry(thread.pid).or_default();
            if let Some(mapping) = news(told, &thread.process.space, address)? {
                let description = &symbols.dso(mapping.dso).description;
                encoder.mmap(&binaries::record_of(mapping, description, thread.pid));
            }
        }
        Ok(())
    }
}

impl Machine {
    /// For reading excerpts, which carry all their names.
    pub fn of_excerpts() -> Self {
        let sources = Sources { is_sealed: true, ..Sources::default() };
        Self { has_own_side_band: true, ..Self::recorded(sources) }
    }

    pub(super) fn start_excerpt(&mut self) {
        self.tasks.mark_all_stale();
        self.kernel.extras = Space::default();
        for process in self.tasks.processes.values_mut() {
            (process.space, process.text) = (Space::default(), None);
        }
    }
}
