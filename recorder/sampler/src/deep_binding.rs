//! Keeps a library that is loaded with `RTLD_DEEPBIND`, as PHP's extensions are, from bypassing the
//! sampler. Its blocks would be missing, and those of others that it frees would look like leaks.
//!
//! Such a library binds to its own dependencies before anything that was preloaded. So ahead of the
//! first such `dlopen`, each symbol that a wrapper passes its calls on to is pointed at that wrapper.
//! The library's calls then end in the same functions as without the sampler.

use core::sync::atomic::{AtomicBool, Ordering};

use crate::next::{self, DLOPEN};
use crate::symbol_table::{Symbol, SymbolTable};
use crate::wrappers::{self, WRAPPED};

const RTLD_DEEPBIND: usize = 8;

static IS_REDIRECTED: AtomicBool = AtomicBool::new(false);

#[unsafe(no_mangle)]
extern "C" fn dlopen(path: usize, flags: usize, unused: usize) -> usize {
    if flags & RTLD_DEEPBIND != 0 && !IS_REDIRECTED.swap(true, Ordering::Relaxed) {
        redirect();
    }
    // It must be a jump, since `dlopen` takes the search path and `$ORIGIN` from its caller's library.
    become DLOPEN.get()(path, flags, unused)
}

#[cold]
#[inline(never)]
fn redirect() {
    // Another library's constructor may get here before the sampler's has run.
    wrappers::look_up_all();
    let Some(own) = SymbolTable::own() else { return };
    // Not by the wrapper's name in Rust, which may bind to a function of the program.
    let wrapper_of = |symbol: Symbol| {
        let next = WRAPPED
            .iter()
            .find(|next| next.get() as usize == symbol.address() && symbol.is_named(next.name))?;
        own.symbols().find(|it| it.is_named(next.name)).map(Symbol::address)
    };
    let mut previous = None;
    for next in WRAPPED.iter().filter(|next| !next.is_fallback()) {
        let base = next::library_base(next.get());
        if base != core::mem::replace(&mut previous, base) {
            // SAFETY: the program started with the library, so it stays loaded.
            base.and_then(|base| unsafe { SymbolTable::of_library(base) })
                .inspect(|table| table.change(wrapper_of));
        }
    }
}
