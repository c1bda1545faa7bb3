//! One DSO, and what has been read of it. Everything is read on first use and can be let go again.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use super::description::Description;
use super::dwarf::Dwarf;
use super::identity::FileVersion;
use super::image::Image;
use super::locate::User;
use super::table::SymbolTable;
use super::unwind::Cfi;

/// How many of the processes that mapped a binary are remembered as ways to reach it.
const MAX_USERS: usize = 4;

/// A binary and its separate debug file, while they are open.
pub(super) struct Files {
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

pub(super) struct Names {
    pub table: Arc<SymbolTable>,
    /// What to add to an address in the table to get a place's offset.
    pub shift: u64,
}

impl From<SymbolTable> for Names {
    fn from(table: SymbolTable) -> Self {
        Self { table: Arc::new(table), shift: 0 }
    }
}

/// What is held of a DSO.
#[derive(Default)]
pub(super) struct Loaded {
    pub files: RefCell<Option<Rc<Files>>>,
    /// `None` if they could not be read.
    pub names: OnceCell<Option<Names>>,
    pub dwarf: OnceCell<Option<Dwarf>>,
    /// Until all this is reset, there is no further attempt.
    pub has_failed: Cell<bool>,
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
            && self.names.get().into_iter().flatten().all(|names| names.table.is_intact())
    }
}

pub struct Dso {
    pub description: Description,
    pub short_name: Vec<u8>,
    /// By the recording's clock.
    pub(super) first_mapped: u64,
    pub(super) users: RefCell<Vec<User>>,
    /// Of a file without a build id, once it has been read.
    pub(super) version: Cell<Option<FileVersion>>,
    pub(super) was_warned_of: Cell<bool>,
    pub(super) loaded: Loaded,
}

impl Dso {
    pub(super) fn new(description: Description, first_mapped: u64) -> Self {
        Self {
            short_name: description.short_name(),
            description,
            first_mapped,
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

    /// What was read of it is right for the samples from this time on.
    pub fn valid_from(&self) -> u64 {
        self.version.get().map_or(0, |version| version.valid_from)
    }
}
