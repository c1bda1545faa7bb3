//! One DSO, and what has been read of it. Everything is read on first use, and can be freed again.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use super::debug_info::DebugInfo;
use super::description::Description;
use super::embedded::Embedded;
use super::identity::FileVersion;
use super::image::Image;
use super::jit::{Compiler, JitNames};
use super::locate::Mapper;
use super::table::SymbolTable;
use super::unwind::Cfi;

/// How many of the processes that mapped a binary are remembered, to open it through /proc.
const MAX_MAPPERS: usize = 4;

/// A binary and its separate debug file, while they are open.
pub(super) struct Files {
    /// If only the debug file was found, this is that file. See [`Image::into_stand_in`].
    pub binary: Arc<Image>,
    pub debug: Option<Arc<Image>>,
    cfi: OnceCell<Cfi>,
}

impl Files {
    pub fn new(binary: Arc<Image>, debug: Option<Arc<Image>>) -> Self {
        Self { binary, debug, cfi: OnceCell::new() }
    }

    pub fn cfi(&self) -> &Cfi {
        self.cfi.get_or_init(|| Cfi::new(Arc::clone(&self.binary), self.debug.clone()))
    }
}

pub(super) struct Table {
    pub symbols: Arc<SymbolTable>,
    /// What to add to an address in the table to get a place's offset.
    pub shift: u64,
}

/// The symbols that were read from a DSO's files, as opposed to those embedded in the recording.
pub(super) enum DsoNames {
    Table(Table),
    Jit(Box<JitNames>),
}

impl From<SymbolTable> for DsoNames {
    fn from(table: SymbolTable) -> Self {
        Self::Table(Table { symbols: Arc::new(table), shift: 0 })
    }
}

/// What has been read from a DSO's files. Replacing it with the default frees all of that.
#[derive(Default)]
pub(super) struct Loaded {
    pub files: RefCell<Option<Rc<Files>>>,
    /// Contains `None` if the symbols could not be read.
    pub names: OnceCell<Option<DsoNames>>,
    pub debug_info: OnceCell<Option<DebugInfo>>,
    /// Reading failed, and is not tried again until this struct is reset.
    pub has_failed: Cell<bool>,
    /// The owner of the files had too little memory left. See [`super::Symbols::within_budget`].
    pub is_over_budget: Cell<bool>,
    /// Whether the DSO was used since the last [`super::Symbols::close_idle`].
    pub was_used: Cell<bool>,
}

impl Loaded {
    pub fn has_anything_loaded(&self) -> bool {
        self.files.borrow().is_some() || self.names.get().is_some()
    }

    /// False once a file is seen to have been overwritten in place.
    pub fn is_intact(&self) -> bool {
        self.files.borrow().iter().all(|files| files.binary.is_intact())
            && self.table().is_none_or(SymbolTable::is_intact)
    }

    /// Takes the files' pages out of the resident set.
    pub fn release_pages(&self) {
        if let Some(files) = self.files.borrow().as_ref() {
            files.binary.release_pages();
        }
        if let Some(table) = self.table() {
            table.release_pages();
        }
    }

    fn table(&self) -> Option<&SymbolTable> {
        match self.names.get()?.as_ref()? {
            DsoNames::Table(table) => Some(&table.symbols),
            DsoNames::Jit(_) => None,
        }
    }
}

pub struct Dso {
    pub description: Description,
    pub short_name: Vec<u8>,
    /// For JIT code, what is known of the compiler that generated it.
    pub compiler: Compiler,
    /// When the DSO was first mapped, by the recording's clock. `None` if so far only a note has
    /// mentioned it.
    pub(super) first_mapped: Option<u64>,
    pub(super) embedded: Option<Box<Embedded>>,
    /// Processes through which the file may be reachable.
    pub(super) mappers: RefCell<Vec<Mapper>>,
    /// For a file without a build id, the version that was read.
    pub(super) version: Cell<Option<FileVersion>>,
    pub(super) was_warned_of: Cell<bool>,
    pub(super) loaded: Loaded,
}

impl Dso {
    pub(super) fn new(description: Description) -> Self {
        Self {
            short_name: description.short_name(),
            description,
            compiler: Compiler::default(),
            first_mapped: None,
            embedded: None,
            mappers: RefCell::default(),
            version: Cell::new(None),
            was_warned_of: Cell::new(false),
            loaded: Loaded::default(),
        }
    }

    pub fn add_mapper(&self, mapper: Mapper) {
        let mut mappers = self.mappers.borrow_mut();
        // When the list is full, the second entry goes: the first process may be a long-lived
        // server, and the latest ones are the likeliest to be alive.
        match mappers.iter().position(|known| known.pid == mapper.pid) {
            Some(_) if mapper.addresses.is_empty() => {}
            Some(known) => mappers[known] = mapper,
            None => {
                if mappers.len() == MAX_MAPPERS {
                    mappers.remove(1);
                }
                mappers.push(mapper);
            }
        }
    }

    /// Whether every mapping of the DSO had the version of the file that was read.
    pub(super) fn is_valid_for_all_mappings(&self) -> bool {
        self.version.get().is_none_or(|version| self.was_mapped_as(&version))
    }

    /// Whether the file already had this version when the DSO was first mapped.
    pub(super) fn was_mapped_as(&self, version: &FileVersion) -> bool {
        version.changed_at <= self.first_mapped.unwrap_or(0)
    }

    /// The time from which samples saw the version of the file that was read.
    pub fn valid_from(&self) -> u64 {
        self.version.get().map_or(0, |version| version.valid_from)
    }
}
