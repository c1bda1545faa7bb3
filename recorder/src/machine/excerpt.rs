//! Excerpts: streams in which each sample is preceded by only the side-band records that it needs.
//! At a low sampling rate that is a small part of the side-band, and a short-lived process takes no
//! room unless it is sampled. The window of `serve` stores its samples this way.
//!
//! A `FINISHED_INIT` record starts an excerpt. The reader then forgets all mappings, and treats
//! each process as stale until a note marks it as described.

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
use crate::symbols::SymbolSources;

/// Writes the side-band records of an excerpt.
pub struct Excerpt {
    /// The attr of the recording's first event, which the records are encoded for.
    attr: Attr,
    /// `None` if the next sample starts a new excerpt.
    reader: Option<ReaderState>,
}

/// What the reader knows from the records of this excerpt so far.
#[derive(Default)]
struct ReaderState {
    threads: HashMap<Tid, (Pid, CommId)>,
    spaces: HashMap<Pid, Space>,
    /// The processes that a note has marked as described.
    described: HashSet<Pid>,
    has_kernel_text: bool,
    kernel_extras: Space,
    cgroups: HashSet<u64>,
}

/// The reader knows something that is no longer true, and that no record can retract. A new excerpt
/// must start.
struct Outdated;

impl Excerpt {
    pub fn new(attr: Attr) -> Self {
        Self { attr, reader: None }
    }

    pub fn start_anew(&mut self) {
        self.reader = None;
    }

    /// Writes the records that the reader still needs to understand the sample.
    pub fn put_side_band_for(
        &mut self,
        machine: &mut Machine,
        sample: &Sample,
        out: &mut BytesMut,
    ) {
        let thread = machine.view(sample.pid, sample.tid);
        let mut encoder = Encoder { out, attr: &self.attr, trailer: Trailer::default() };
        while self
            .reader
            .as_mut()
            .is_none_or(|reader| reader.add(&thread, sample, &mut encoder).is_err())
        {
            put_record(encoder.out, Kind::FINISHED_INIT, 0, |_| {});
            self.reader = Some(ReaderState::default());
        }
    }
}

/// Returns the mapping at `address` if the reader lacks it, and adds it to `reader`.
fn missing_mapping<'a>(
    reader: &mut Space,
    actual: &'a Space,
    address: u64,
) -> Result<Option<&'a Mapping>, Outdated> {
    match actual.find(address) {
        found if found == reader.find(address) => Ok(None),
        Some(mapping) => {
            reader.insert(*mapping);
            Ok(Some(mapping))
        }
        None => Err(Outdated),
    }
}

impl ReaderState {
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
        if thread.is_stale() && self.described.contains(&pid) {
            return Err(Outdated);
        } else if !thread.is_stale() && is_known && self.described.insert(pid) {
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
            let text = if self.has_kernel_text { None } else { kernel.text.as_ref() };
            self.has_kernel_text |= text.is_some();
            let extra = missing_mapping(&mut self.kernel_extras, &kernel.extras, address)?;
            for mapping in text.into_iter().chain(extra) {
                super::kernel::put_mapping(mapping, symbols, encoder);
            }
        } else if mode == Mode::User && !is_interpreted(address) {
            let reader = self.spaces.entry(thread.pid).or_default();
            if let Some(mapping) = missing_mapping(reader, &thread.process.space, address)? {
                let description = &symbols.dso(mapping.dso).description;
                encoder.mmap(&binaries::record_of(mapping, description, thread.pid));
            }
        }
        Ok(())
    }
}

impl Machine {
    /// A machine for reading excerpts. All their names are embedded, so it opens no files.
    pub fn of_excerpts() -> Self {
        let sources = SymbolSources { is_recording_only: true, ..SymbolSources::default() };
        Self { has_own_side_band: true, ..Self::recorded(sources) }
    }

    pub(super) fn start_excerpt(&mut self) {
        self.tasks.mark_all_stale();
        self.kernel.extras = Space::default();
        for process in self.tasks.processes.values_mut() {
            process.space = Space::default();
            process.text = None;
        }
    }
}
