//! The symbols of the recorded kernel and its modules.

use std::cell::{Cell, OnceCell, RefCell};
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;

use log::warn;

use super::dso::Table;
use super::elf;
use super::image::Image;
use super::locate::SymbolSources;
use super::text_tables::Kallsyms;
use crate::format::side_band::BuildId;
use crate::host::privileges::remedy;
use crate::host::running_kernel;

/// The kernel that a recording was made on.
#[derive(Default)]
pub struct Kernel {
    pub build_id: Option<BuildId>,
    pub release: String,
    /// The name and the recorded address of a symbol, which give the kernel's KASLR offset.
    pub anchor: Option<(Vec<u8>, u64)>,
    pub text_len: u64,
    /// The thread that [`Self::prefetch`] started.
    loading: Cell<Option<JoinHandle<Kallsyms>>>,
    kallsyms: OnceCell<Kallsyms>,
    /// The warnings that were given, which a retry does not repeat.
    warnings: RefCell<Vec<String>>,
}

/// The kernel's debug image, which has its symbols, its code and its DWARF.
pub(super) struct Vmlinux {
    pub image: Arc<Image>,
    pub table: Table,
}

impl Kernel {
    /// Whether this is the kernel that is running now.
    pub fn is_running(&self) -> bool {
        match self.build_id {
            Some(id) => running_kernel::build_id() == Some(id),
            // An unfinished recording has neither a build id nor a release, so the address and the
            // size of the kernel's text are compared.
            None if self.release.is_empty() => {
                self.text_len == running_kernel::text_len()
                    && self.anchor.as_ref().is_some_and(|(name, address)| {
                        running_kernel::text_anchor()
                            .is_some_and(|own| (own.0.as_bytes(), own.1) == (name, *address))
                    })
            }
            None => self.release.as_bytes() == rustix::system::uname().release().to_bytes(),
        }
    }

    fn kallsyms_file(&self, sources: &SymbolSources) -> Option<File> {
        let running = (sources.symfs.is_none() && self.is_running())
            .then(|| PathBuf::from(running_kernel::KALLSYMS));
        let cached = || Some(sources.cache_entry(self.build_id?)?.join("kallsyms"));
        File::open(sources.kallsyms.clone().or(running).or_else(cached)?).ok()
    }

    /// Starts reading kallsyms on another thread, since the kernel takes tens of milliseconds to
    /// generate the file.
    pub fn prefetch(&self, sources: &SymbolSources) {
        let thread = |file| std::thread::Builder::new().spawn(move || Kallsyms::parse(file)).ok();
        if self.kallsyms.get().is_none() {
            self.loading.set(self.loading.take().or_else(|| thread(self.kallsyms_file(sources)?)));
        }
    }

    fn kallsyms(&self, sources: &SymbolSources) -> Option<&Kallsyms> {
        if let Some(read) = self.kallsyms.get() {
            return Some(read);
        }
        let prefetched = self.loading.take().and_then(|thread| thread.join().ok());
        let read = prefetched.or_else(|| self.kallsyms_file(sources).map(Kallsyms::parse))?;
        Some(self.kallsyms.get_or_init(|| read))
    }

    pub(super) fn was_warned_of(&self) -> bool {
        !self.warnings.borrow().is_empty()
    }

    fn warn_once(&self, warning: String) {
        if !self.warnings.borrow().contains(&warning) {
            warn!("{warning}");
            self.warnings.borrow_mut().push(warning);
        }
    }

    /// What to add to an address in a symbol table to get the recorded address. `find` looks up the
    /// anchor's name in that table.
    fn shift(&self, find: impl FnOnce(&[u8]) -> Option<u64>) -> u64 {
        let anchor = self.anchor.as_ref().filter(|(_, recorded)| *recorded != 0);
        anchor.and_then(|(name, recorded)| Some(recorded.wrapping_sub(find(name)?))).unwrap_or(0)
    }

    /// Loads the kernel's symbols from `--vmlinux`, or else from kallsyms, or else from a vmlinux
    /// that is found by build id. Warns of a failure unless `is_quiet`.
    pub(super) fn names(&self, sources: &SymbolSources, is_quiet: bool) -> Option<Table> {
        if sources.vmlinux.is_some()
            && let Some(vmlinux) =
                self.vmlinux(sources).filter(|it| !it.table.symbols.entries().is_empty())
        {
            return Some(vmlinux.table);
        }
        if let Some(kallsyms) = self.kallsyms(sources).filter(|it| !it.kernel.entries().is_empty())
        {
            let shift = self.shift(|name| kallsyms.anchors.get(name).copied());
            return Some(Table { symbols: Arc::clone(&kallsyms.kernel), shift });
        }
        if let Some(vmlinux) = self.vmlinux(sources) {
            return Some(vmlinux.table);
        }
        if is_quiet {
            return None;
        }
        let cause = if sources.kallsyms.is_some() {
            "the --kallsyms file has no symbols"
        } else if !self.is_running() {
            "the running kernel is another build than the recorded one"
        } else if sources.symfs.is_some() {
            "--symfs has no vmlinux for it"
        } else {
            &format!("/proc/kallsyms hides them (kernel.kptr_restrict); {}", remedy("CAP_SYSLOG"))
        };
        self.warn_once(format!(
            "kernel addresses stay unresolved: {cause}; --kallsyms takes a copy of the recorded \
             machine's /proc/kallsyms"
        ));
        None
    }

    /// Opens the `--vmlinux` file, unless its build id differs from the recorded kernel's.
    fn given_vmlinux(&self, sources: &SymbolSources) -> Option<Image> {
        let image = sources.given_vmlinux()?;
        if self.build_id.is_some_and(|id| image.build_id() != Some(id)) {
            self.warn_once(
                "the --vmlinux file is another build than the recorded kernel, so it is not used"
                    .into(),
            );
            return None;
        }
        Some(image)
    }

    pub(super) fn vmlinux(&self, sources: &SymbolSources) -> Option<Vmlinux> {
        let found = || sources.vmlinux(self.build_id?, &self.release);
        let image = Arc::new(self.given_vmlinux(sources).or_else(found)?);
        let table = elf::kernel_symbols(&image);
        let shift = self.shift(|name| {
            Some(table.entries().iter().find(|entry| table.raw_name(entry) == name)?.start)
        });
        Some(Vmlinux { image, table: Table { symbols: Arc::new(table), shift } })
    }

    /// Loads a module's symbols from kallsyms. `name` includes the brackets, as in `[ext4]`, and
    /// `start` is the module's address in the recording.
    pub(super) fn module_names(
        &self,
        sources: &SymbolSources,
        name: &[u8],
        start: u64,
        build_id: Option<BuildId>,
        is_quiet: bool,
    ) -> Option<Table> {
        let table = Arc::clone(self.kallsyms(sources)?.modules.get(name)?);
        if sources.kallsyms.is_some() || !self.is_running() {
            return Some(Table { symbols: table, shift: 0 });
        }
        let bare = String::from_utf8_lossy(name).replace(['[', ']'], "");
        if build_id.is_some_and(|id| running_kernel::module_build_id(&bare) != Some(id)) {
            if !is_quiet {
                self.warn_once(format!(
                    "the loaded module {bare} is another build than the recorded one, so its \
                     addresses stay unresolved; pass --kallsyms"
                ));
            }
            return None;
        }
        let loaded = running_kernel::modules().into_iter().find(|module| module.name == bare);
        Some(Table {
            symbols: table,
            shift: loaded.map_or(0, |module| start.wrapping_sub(module.start)),
        })
    }
}
