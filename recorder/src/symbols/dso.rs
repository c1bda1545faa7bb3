//! One DSO, and what has been read of it. Everything is read on first use and can be let go again.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use super::debug_info::DebugInfo;
use super::description::Description;
use super::embedded::Embedded;
use super::identity::FileVersion;
use super::image::Image;
use super::jit::{Compiler, JitNames};
use super::locate::User;
use super::table::SymbolTable;
use super::unwind::Cfi;

/// How many of the processes that mapped a binary are remembered as ways to reach it.
const MAX_USERS: usize = 4;

/// A binary and its separate debug file, while they are open.
pub(super) struct Files {
    /// See [`Image::into_stand_in`].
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

pub(super) enum Names {
    Table(Table),
    Jit(Box<JitNames>),
}

impl From<SymbolTable> for Names {
    fn from(table: SymbolTable) -> Self {
        Self::Table(Table { symbols: Arc::new(table), shift: 0 })
    }
}

/// What is held of a DSO.
#[derive(Default)]
pub(super) struct Loaded {
    pub files: RefCell<Option<Rc<Files>>>,
    /// `None` if they could not be read.
    pub names: OnceCell<Option<Names>>,
    pub debug_info: OnceCell<Option<DebugInfo>>,
    /// Until all this is reset, there is no further attempt.
    pub has_failed: Cell<bool>,
    /// See [`super::Symbols::within_budget`].
    pub is_over_budget: Cell<bool>,
    /// Since the last look for what is idle.
    pub was_used: Cell<bool>,
}

impl Loaded {
    pub fn holds_anything(&self) -> bool {
        self.files.borrow().is_some() || self.names.get().is_some()
    }

    /// False once a file is seen to have been overwritten in place.
    pub fn is_intact(&self) -> bool {
        self.files.borrow().iter().all(|files| files.binary.is_intact())
            && self.table().is_none_or(SymbolTable::is_intact)
    }

    /// Takes the files' pages out of the resident set.
    pub fn release_pages(&self) {
        self.files.borrow().iter().for_each(|files| files.binary.release_pages());
        self.table().into_iter().for_each(SymbolTable::release_pages);
    }

    fn table(&self) -> Option<&SymbolTable> {
        match self.names.get()?.as_ref()? {
            Names::Table(table) => Some(&table.symbols),
            Names::Jit(_) => None,
        }
    }
}

pub struct Dso {
    pub description: Description,
    pub short_name: Vec<u8>,
    /// Of JIT code.
    pub compiler: Compiler,
    /// By the recording's clock. A note can tell of it before it is mapped.
    pub(super) first_mapped: Option<u64>,
    pub(super) embedded: Option<Box<Embedded>>,
    pub(super) users: RefCell<Vec<User>>,
    /// Of a file without a build id, once it has been read.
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
            users: RefCell::default(),
            version: Cell::new(None),
            was_warned_of: Cell::new(false),
            loaded: Loaded::default(),
        }
    }

    pub fn add_user(&self, user: User) {
        let mut users = self.users.borrow_mut();
        // The first user may be a long-lived server, and the latest ones are the likeliest to live.
        match users.iter().position(|known| known.pid == user.pid) {
            Some(_) if user.addresses.is_empty() => {}
            Some(known) => users[known] = user,
            None => {
                if users.len() == MAX_USERS {
                    users.remove(1);
                }
                users.push(user);
            }
        }
    }

    /// Whether what was read of it is what all its mappings showed.
    pub(super) fn is_right_for_all(&self) -> bool {
        self.version.get().is_none_or(|version| self.was_mapped_as(&version))
    }

    pub(super) fn was_mapped_as(&self, version: &FileVersion) -> bool {
        version.changed_at <= self.first_mapped.unwrap_or(0)
    }

    /// What was read of it is right for the samples from this time on.
    pub fn valid_from(&self) -> u64 {
        self.version.get().map_or(0, |version| version.valid_from)
    }
}
