//! Publishes where each of the target's processes has the variables of labels.
//!
//! A program's own variables are found by the kernel in any process of it, from its exec on. Those of
//! a library take a look at the process, and its labels are unknown until then. A process is looked at
//! whenever it maps code, and whenever an eBPF program asks for that.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use log::warn;
use recorder_common::labels::{Location, MAX_LABELS, recipe_number};

use super::binaries::{Binaries, Binary};
use crate::bpf::labels::{LabelMaps, ProcessKey};
use crate::format::{Pid, Tid};
use crate::host::procfs;
use crate::source::files::{self, CodeMapping, MappedFile, ProcessCode};
use crate::source::inbox::{Changes, Inbox, Mapped};
use crate::symbols::image::load_bias;

/// How long an eBPF program's request for a location may go unnoticed.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long a process that could not be read is left alone, and how many such are remembered.
const RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_REFUSED: usize = 4096;

pub struct Locator {
    maps: Arc<LabelMaps>,
    pub binaries: Binaries,
    /// The processes that could not be read, each with the time of the attempt.
    refused: HashMap<Pid, Instant>,
}

/// A process's key, and the address at which its program's code starts. `None` if it has ended, has no
/// memory of its own, or may not be read.
fn identify(pid: Pid, thread: Tid) -> Option<(ProcessKey, u64)> {
    let stat = procfs::stat(thread).filter(|stat| stat.stack_start != 0)?;
    let key =
        ProcessKey { pid, stack_start: stat.stack_start, code_pages: procfs::code_pages(thread)? };
    Some((key, stat.code_start))
}

impl Locator {
    pub fn new(maps: Arc<LabelMaps>) -> Self {
        Self { binaries: Binaries::new(Arc::clone(&maps)), maps, refused: HashMap::default() }
    }

    /// Locates the running `processes`, and the program that a command will run.
    pub fn begin(&mut self, processes: &[Pid], command: Option<(Pid, &Path)>) -> Result<()> {
        // Until its exec, the command has the recorder's own binaries.
        for &pid in processes.iter().filter(|&&pid| command.is_none_or(|(it, _)| it != pid)) {
            self.locate(pid);
        }
        let files = command.iter().flat_map(|it| files::of_program(it.1)).enumerate();
        let binaries = Vec::from_iter(files.map(|(index, file)| self.search(&file, index == 0)));
        self.binaries.choose(&binaries);
        self.binaries.check_refusals()?;
        if command.is_none() {
            self.binaries.missing().for_each(|error| warn!("so far, {error}"));
        }
        Ok(())
    }

    fn search(&mut self, file: &MappedFile, is_program: bool) -> Arc<Binary> {
        let binary = self.binaries.search(file);
        if is_program && let Some(location) = binary.location_of_program(file) {
            self.maps.locations.put_program(&location);
        }
        binary
    }

    /// The program's variables hide those of libraries, and a library's those of later ones, which are
    /// mapped below it.
    fn location(&mut self, code: &ProcessCode, files: &[MappedFile], code_start: u64) -> Location {
        let mut mapped = Vec::from_iter(code.mappings.iter().zip(files).rev());
        mapped.sort_by_key(|(mapping, _)| !mapping.addresses.contains(&code_start));
        let absent = if code.is_incomplete { recipe_number::UNKNOWN } else { recipe_number::NONE };
        let mut location = Location { recipes: [absent; MAX_LABELS], ..Location::default() };
        let search = |(mapping, file): &(&CodeMapping, &MappedFile)| {
            self.search(file, mapping.addresses.contains(&code_start))
        };
        let binaries = Vec::from_iter(mapped.iter().map(search));
        for (label, chosen) in self.binaries.choose(&binaries).into_iter().enumerate() {
            let Some((binary, mapping)) = chosen.map(|it| (&binaries[it], mapped[it].0)) else {
                continue;
            };
            let base = load_bias(binary.code.iter().cloned(), &mapping.addresses, mapping.bias);
            (location.recipes[label], location.bases[label]) =
                binary.recipes[label].zip(base).unwrap_or((recipe_number::UNKNOWN, 0));
        }
        location
    }

    fn locate(&mut self, pid: Pid) {
        let checks_access = self.maps.plan.checks_access;
        let live = |thread| Some((thread, identify(pid, thread)?));
        let found =
            live(pid.main_thread()).or_else(|| procfs::threads(pid).into_iter().find_map(live));
        let Some((thread, identity @ (key, code_start))) =
            found.filter(|&(thread, _)| !checks_access || procfs::may_read_memory(thread))
        else {
            if self.refused.len() == MAX_REFUSED {
                self.refused.clear();
            }
            self.refused.insert(pid, Instant::now());
            return;
        };
        let (code, files) = files::of_process(pid);
        // If its code has changed meanwhile, it is looked at again for that.
        let is_unchanged = code.thread.is_some() && identify(pid, thread) == Some(identity);
        // The search also serves the next process of the same program.
        let location = self.location(&code, &files, code_start);
        if !is_unchanged {
            return;
        } else if checks_access || code.is_incomplete {
            return self.maps.locations.put_process(key, location);
        }
        self.maps.locations.put_family(key, location);
        // The first probe that a process hits adds a page to its code, without a record.
        let mut located =
            self.maps.plan.labels.iter().zip(location.recipes).filter(|it| it.0.needs_location());
        if located.all(|(_, recipe)| recipe >= recipe_number::FIRST) {
            self.maps
                .locations
                .put_family(ProcessKey { code_pages: key.code_pages + 1, ..key }, location);
        }
    }

    fn apply(&mut self, changes: &Changes) {
        let checks_access = self.maps.plan.checks_access;
        let is_gone = |pid| changes.left.contains(&pid) || changes.joined.contains_key(&pid);
        if checks_access && !(changes.left.is_empty() && changes.joined.is_empty()) {
            self.maps.locations.forget_processes(is_gone);
        }
        self.refused.retain(|_, since| since.elapsed() < RETRY_DELAY);
        self.to_locate(changes).into_iter().for_each(|pid| self.locate(pid));
        for (&pid, mapped) in &changes.mapped {
            if self.refused.contains_key(&pid) {
                self.search_after_exit(pid, mapped);
            }
        }
    }

    fn to_locate(&self, changes: &Changes) -> HashSet<Pid> {
        // A fork has the location of its parent, unless access to each process is checked.
        let checks_access = self.maps.plan.checks_access;
        let joined =
            changes.joined.iter().filter(|(_, (parent, _))| checks_access || parent.is_none());
        let wanted = self.maps.take_wanted().filter(|pid| !self.refused.contains_key(pid));
        joined.map(|it| it.0).chain(changes.mapped.keys()).copied().chain(wanted).collect()
    }

    /// A process that has ended can still show where the next one of its program has its variables.
    fn search_after_exit(&mut self, pid: Pid, mapped: &Mapped) {
        for file in mapped.files.keys().filter_map(|file| MappedFile::once_mapped_by(pid, file)) {
            let binary = self.search(&file, true);
            self.binaries.choose(&[binary]);
        }
    }

    /// Follows the target until the inbox is closed.
    pub fn follow(&mut self, inbox: &Inbox) {
        loop {
            let changes = inbox.take(POLL_INTERVAL);
            self.apply(&changes);
            if changes.is_closed {
                return;
            }
        }
    }
}
