//! Finds the functions that the program would have called without the sampler.

use core::cell::Cell;
use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::null_mut;
use core::sync::atomic::{AtomicPtr, AtomicU8, Ordering};

/// Any function of an allocator. Each takes at most three words in registers, so a wrapper can pass
/// three on, whatever their number and meaning.
///
/// `operator new` may throw. A wrapper has nothing to clean up and has an unwind table, so the exception
/// passes through it as it would through C.
pub type Function = extern "C" fn(usize, usize, usize) -> usize;

const RTLD_DEFAULT: isize = 0;
const RTLD_NEXT: isize = -1;
const RTLD_LAZY: usize = 1;
const RTLD_NOLOAD: usize = 4;

pub static DLOPEN: Next = Next::new(c"dlopen", fail);

unsafe extern "C" {
    fn dlsym(handle: isize, name: *const c_char) -> Option<Function>;
    fn dladdr(address: usize, info: *mut Library) -> c_int;
    safe fn dlerror() -> *const c_char;
}

/// Set while the thread is in `dlsym`, which may call the allocator, and copes if that fails.
#[thread_local]
static IS_LOOKING_UP: Cell<bool> = Cell::new(false);

pub fn is_looking_up() -> bool {
    IS_LOOKING_UP.get()
}

fn look_up(handle: isize, name: &CStr) -> Option<Function> {
    IS_LOOKING_UP.set(true);
    // SAFETY: the name ends with a NUL, and the handle is one that the linker knows.
    let found = unsafe { dlsym(handle, name.as_ptr()) };
    if found.is_none() {
        // The program must not get this error for one of its own.
        dlerror();
    }
    IS_LOOKING_UP.set(false);
    found
}

/// The definition that the program itself uses.
pub fn first_definition(name: &CStr) -> Option<Function> {
    look_up(RTLD_DEFAULT, name)
}

/// `Dl_info`.
#[repr(C)]
#[derive(Default)]
struct Library {
    path: usize,
    base: usize,
    symbol: [usize; 2],
}

fn library_at(address: usize) -> Option<Library> {
    let mut library = Library::default();
    // SAFETY: it only fills the structure.
    (unsafe { dladdr(address, &raw mut library) } != 0).then_some(library)
}

/// The address of the ELF header of the library that has `function`.
pub fn library_base(function: Function) -> Option<usize> {
    library_at(function as usize).map(|library| library.base)
}

pub fn is_in_one_library(first: Function, second: Function) -> bool {
    library_base(first) == library_base(second)
}

/// The definition in the library that has `address`, or in one that it depends on.
pub fn definition_near(address: usize, name: &CStr) -> Option<Function> {
    let handle = DLOPEN.get()(library_at(address)?.path, RTLD_LAZY | RTLD_NOLOAD, 0);
    if handle == 0 { None } else { look_up(handle as isize, name) }
}

pub extern "C" fn fail(_: usize, _: usize, _: usize) -> usize {
    0
}

const WAS_CALLED: u8 = 1;
const HAS_CALLED_BACK: u8 = 2;

/// A function that is looked up once.
pub struct Next {
    pub name: &'static CStr,
    handle: isize,
    /// What stands in if no library has it.
    fallback: Function,
    found: AtomicPtr<c_void>,
    /// A set of [`WAS_CALLED`] and [`HAS_CALLED_BACK`].
    habits: AtomicU8,
}

impl Next {
    /// The definition after the sampler's own.
    pub const fn new(name: &'static CStr, fallback: Function) -> Self {
        Self {
            name,
            handle: RTLD_NEXT,
            fallback,
            found: AtomicPtr::new(null_mut()),
            habits: AtomicU8::new(0),
        }
    }

    /// See [`first_definition`].
    pub const fn first(name: &'static CStr) -> Self {
        Self { handle: RTLD_DEFAULT, ..Self::new(name, fail) }
    }

    /// `None` until it has been looked up.
    #[inline(always)]
    pub fn known(&self) -> Option<Function> {
        // SAFETY: the pointer is null or a function.
        unsafe { core::mem::transmute(self.found.load(Ordering::Relaxed)) }
    }

    #[inline(always)]
    pub fn get(&self) -> Function {
        self.known().unwrap_or_else(|| self.find())
    }

    #[cold]
    #[inline(never)]
    fn find(&self) -> Function {
        if IS_LOOKING_UP.get() {
            return fail;
        }
        let found = look_up(self.handle, self.name).unwrap_or(self.fallback);
        self.found.store(found as *mut c_void, Ordering::Relaxed);
        found
    }

    /// `has_called_back` says whether the function has called a wrapper meanwhile.
    #[inline(always)]
    pub fn note_call(&self, has_called_back: bool) {
        let habit = if has_called_back { HAS_CALLED_BACK } else { WAS_CALLED };
        if self.habits.load(Ordering::Relaxed) & habit == 0 {
            self.habits.fetch_or(habit, Ordering::Relaxed);
        }
    }

    /// Whether it is known to do its work without calling a wrapper.
    #[inline(always)]
    pub fn is_leaf(&self) -> bool {
        self.habits.load(Ordering::Relaxed) == WAS_CALLED
    }

    /// False until it has been looked up.
    #[inline(always)]
    pub fn is_fallback(&self) -> bool {
        self.found.load(Ordering::Relaxed) == self.fallback as *mut c_void
    }
}
