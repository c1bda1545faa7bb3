//! Finds the sites in an allocator's functions, for a process that has no sampler.

use anyhow::Result;
use object::elf::STT_GNU_IFUNC;
use object::{Object, ObjectSymbol};

use super::flow::{Body, Flow};
use super::{Role, Site, SiteFinder};

/// What a hit means for the heap. Sites are attached in this order, so that no block is sampled before
/// its free can be seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum HeapRole {
    /// The USDT probes of a sampler.
    SampledFree,
    SampledAlloc,
    /// The entry of a function with the arguments of `free`.
    Free,
    /// A `ret` of a function that allocates.
    Return,
    /// A jump out of such a function that cannot be followed, and may lead to `memset`.
    Jump,
    /// The entries of the functions with the arguments of these.
    Realloc,
    Malloc,
    Calloc,
    Memalign,
    PosixMemalign,
}

impl HeapRole {
    pub fn is_in_sampler(self) -> bool {
        self <= Self::SampledAlloc
    }
}

/// What jemalloc, its Rust crate, mimalloc and tcmalloc may put in front of their functions' names.
const PREFIXES: [&str; 5] = ["", "je_", "_rjem_", "mi_", "tc_"];

/// The functions that free or move a block, and that a sampler does not wrap.
const OWN_INTERFACE: [&str; 6] =
    ["dallocx", "sdallocx", "rallocx", "mi_free", "tc_free", "tc_delete"];

fn without_prefixes(name: &str) -> impl Iterator<Item = &str> {
    let unversioned = name.split('@').next().unwrap_or(name);
    PREFIXES.into_iter().filter_map(move |prefix| unversioned.strip_prefix(prefix))
}

/// Whether a mangled operator's further arguments are only a size, an alignment and `nothrow`. Those
/// of placement `new` are not.
fn has_usual_arguments(rest: &str) -> bool {
    let usual = ["m", "St11align_val_t", "RKSt9nothrow_t"];
    usual.iter().fold(rest, |rest, it| rest.strip_prefix(it).unwrap_or(rest)).is_empty()
}

fn role_of(name: &str) -> Option<HeapRole> {
    let is_operator = |starts: [&str; 2]| {
        starts.iter().any(|start| name.strip_prefix(start).is_some_and(has_usual_arguments))
    };
    Some(match name {
        "malloc" | "valloc" | "pvalloc" | "mallocx" | "zalloc" | "malloc_aligned"
        | "zalloc_aligned" => HeapRole::Malloc,
        "calloc" => HeapRole::Calloc,
        "realloc" | "rallocx" | "realloc_aligned" => HeapRole::Realloc,
        "memalign" | "aligned_alloc" => HeapRole::Memalign,
        "posix_memalign" => HeapRole::PosixMemalign,
        "free" | "cfree" | "free_sized" | "free_aligned_sized" | "dallocx" | "sdallocx" => {
            HeapRole::Free
        }
        _ if is_operator(["_Znwm", "_Znam"]) => HeapRole::Malloc,
        _ if is_operator(["_ZdlPv", "_ZdaPv"]) => HeapRole::Free,
        _ => return None,
    })
}

impl SiteFinder {
    pub fn exports(&self, name: &str) -> bool {
        let is_it = |it: object::Symbol| !it.is_undefined() && it.name() == Ok(name);
        self.binary.elf().is_some_and(|elf| elf.dynamic_symbols().any(is_it))
    }

    /// Whether the binary imports a function that frees blocks in a way that a sampler does not see, and
    /// whether it exports one. An import may be weak, and so means nothing without an export.
    pub fn has_own_interface(&self) -> [bool; 2] {
        let mut found = [false; 2];
        let Some(elf) = self.binary.elf() else { return found };
        for symbol in elf.dynamic_symbols() {
            found[usize::from(!symbol.is_undefined())] |=
                symbol.name().is_ok_and(|name| OWN_INTERFACE.contains(&name));
        }
        found
    }

    /// The sites in the binary's allocator, if it has one. A library's counts only if it is exported.
    pub fn allocator_sites(&self, follows_frees: bool) -> Result<Vec<Site>> {
        if !self.binary.is_program() && !self.exports("malloc") {
            return Ok(Vec::new());
        }
        let table = self.symbols();
        let named = table.entries().iter().filter_map(|entry| {
            let name = str::from_utf8(table.raw_name(entry)).ok()?;
            let name = name.strip_prefix("__libc_").unwrap_or(name);
            let (plain, role) = without_prefixes(name).find_map(|it| Some((it, role_of(it)?)))?;
            self.is_own_code(entry.start).then_some((entry.range(), role, plain == "malloc"))
        });
        let mut functions = Vec::from_iter(named);
        // Without `malloc` itself, such functions only lead to another binary's allocator.
        if !functions.iter().any(|&(.., is_malloc)| is_malloc) {
            return Ok(Vec::new());
        }
        functions.dedup_by_key(|(extent, ..)| extent.start);
        let mut sites = Vec::new();
        for (extent, role, _) in functions {
            if role == HeapRole::Free && !follows_frees {
                continue;
            }
            let mut bodies = vec![self.decode(&extent)?];
            sites.push(Site::on(Self::entry_of(&bodies[0])?, Role::Heap(role)));
            if role != HeapRole::Free {
                // tcmalloc and mimalloc jump to their own functions through the PLT.
                self.follow_jumps(&mut bodies, |target| self.behind_plt(target).unwrap_or(target));
                sites.extend(self.allocator_exits(&bodies));
            }
        }
        Ok(sites)
    }

    /// The binary's own function that an entry of its PLT is for, if there is one.
    fn behind_plt(&self, entry: u64) -> Option<u64> {
        let (table, name) = (self.symbols(), self.function_at(entry)?.0.strip_suffix(b"@plt")?);
        let own = table.entries().iter().find(|it| table.raw_name(it) == name)?;
        (!self.types_of(name).contains(&STT_GNU_IFUNC)).then_some(own.start)
    }

    fn allocator_exits(&self, bodies: &[Body]) -> impl Iterator<Item = Site> {
        let instructions = bodies.iter().flat_map(|body| &body.instructions);
        instructions.filter(|it| it.can_be_probed).filter_map(move |it| {
            let role = match it.flow {
                Flow::Return => HeapRole::Return,
                Flow::Jump(target) if self.is_own_code(target) => return None,
                Flow::Jump(target) if self.behind_plt(target).is_none() => HeapRole::Jump,
                Flow::Indirect if !self.has_frame_at(it) => HeapRole::Jump,
                _ => return None,
            };
            Some(Site::on(it, Role::Heap(role)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placement_new_is_no_allocator() {
        assert_eq!(role_of("_ZnamSt11align_val_tRKSt9nothrow_t"), Some(HeapRole::Malloc));
        assert_eq!(role_of("_ZdlPvm"), Some(HeapRole::Free));
        assert_eq!([role_of("_ZnwmPv"), role_of("_ZdlPvS_"), role_of("xmalloc")], [None; 3]);
    }
}
