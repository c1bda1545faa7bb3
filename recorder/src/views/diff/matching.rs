//! Gives the binaries, functions and threads of all recordings the names that they have in the last.
//! Addresses differ between builds, and so can the names of files, as with `app-v1` and `app-v2`, and
//! the places that are part of a script's function's name.

use std::collections::{BTreeMap, BTreeSet};

use crate::profile::collect::Profile;
use crate::profile::frames::{Frame, Function};
use crate::symbols::spelling::function_and_file;
use crate::symbols::{Description, DsoId, Origin};
use crate::text::{bracketed, nameless_function};

/// The name of JIT code's DSO has a pid in it, which differs from run to run.
const JIT: &[u8] = b"[JIT]";
/// The kernel keeps this much of a program's name as that of its thread.
const COMM_BYTES: usize = 15;

/// The files of one name in a recording.
#[derive(Default)]
struct Binary<'a> {
    builds: Vec<&'a Description>,
    /// The raw names of the functions that its stacks have.
    functions: BTreeSet<&'a [u8]>,
}

fn binaries(profile: &Profile) -> BTreeMap<&[u8], Binary<'_>> {
    let symbols = &profile.machine.symbols;
    let mut binaries = BTreeMap::<_, Binary>::new();
    let mut seen = BTreeSet::new();
    for frame in profile.frames.all() {
        let dso = symbols.dso(frame.dso);
        let binary = binaries.entry(&dso.short_name[..]).or_default();
        binary.builds.extend(seen.insert(frame.dso).then_some(&dso.description));
        if let Function::Symbol(symbol) = frame.function {
            binary.functions.insert(symbols.raw_name(symbol));
        }
    }
    binaries
}

impl Binary<'_> {
    fn is_file(&self) -> bool {
        self.builds.iter().all(|it| matches!(it.origin, Origin::File { .. }))
    }

    fn shares_build(&self, other: &Self) -> bool {
        self.builds.iter().any(|own| other.builds.iter().any(|it| it.build() == own.build()))
    }
}

/// How strongly two binaries seem to be one, from the surest sign to the least sure. `None` if they
/// do not.
fn likeness([a, b]: [(&[u8], &Binary); 2]) -> Option<(bool, usize, bool)> {
    let letters =
        |name: &[u8]| Vec::from_iter(name.iter().copied().filter(u8::is_ascii_alphabetic));
    let has_id = |it: &Binary| it.builds.iter().all(|build| build.build_id.is_some());
    let common = a.1.functions.intersection(&b.1.functions).count();
    let signs = (has_id(a.1) && a.1.shares_build(b.1), common, letters(a.0) == letters(b.0));
    (a.1.is_file() && b.1.is_file() && signs != (false, 0, false)).then_some(signs)
}

type Name = Vec<u8>;

fn script_functions(profile: &Profile) -> BTreeSet<Name> {
    let symbols = &profile.machine.symbols;
    let frames =
        profile.frames.all().iter().filter(|it| !it.is_waker && it.is_jit_or_interpreted(symbols));
    frames.map(|frame| profile.frames.label(symbols, frame).into()).collect()
}

/// Pairs the functions that only one of two recordings has: first those with the same name in files of the
/// same name, and then those with the same name. If each has several alike, they pair in order.
fn moved_functions(earlier: &BTreeSet<Name>, later: &BTreeSet<Name>) -> BTreeMap<Name, Name> {
    let mut moved = BTreeMap::new();
    let mut unpaired = [earlier.difference(later), later.difference(earlier)].map(Vec::from_iter);
    for parts in [2, 1] {
        let mut alike = BTreeMap::<_, [Vec<&Name>; 2]>::new();
        for (side, names) in unpaired.iter_mut().enumerate() {
            // A shorter line number is a lower one.
            names.sort_by_key(|name| (name.len(), *name));
            for name in names.drain(..) {
                if let Some(key) = function_and_file(name) {
                    alike.entry(key[..parts].to_vec()).or_default()[side].push(name);
                }
            }
        }
        for [from, to] in alike.into_values() {
            if from.len() == to.len() {
                moved.extend(from.into_iter().cloned().zip(to.into_iter().cloned()));
            } else {
                unpaired[0].extend(from);
                unpaired[1].extend(to);
            }
        }
    }
    moved
}

pub struct Matching<'a> {
    profiles: Vec<&'a Profile>,
    /// For each recording, its binaries that the last one has under another name.
    renamed: Vec<BTreeMap<&'a [u8], &'a [u8]>>,
    /// The same for the functions of scripts.
    moved: Vec<BTreeMap<Name, Name>>,
    /// The binaries whose build differs between recordings. A function without a symbol is identified
    /// by its offset, which does not survive a rebuild, so theirs are all one.
    rebuilt: BTreeSet<&'a [u8]>,
}

impl<'a> Matching<'a> {
    pub fn new(profiles: Vec<&'a Profile>) -> Self {
        let all = Vec::from_iter(profiles.iter().map(|profile| binaries(profile)));
        let last = &all[all.len() - 1];
        let renames = |own: &BTreeMap<&'a [u8], Binary>| {
            let mut pairs = Vec::new();
            for (&from, earlier) in own.iter().filter(|it| !last.contains_key(it.0)) {
                for (&to, later) in last.iter().filter(|it| !own.contains_key(it.0)) {
                    pairs.extend(likeness([(from, earlier), (to, later)]).map(|it| (it, from, to)));
                }
            }
            pairs.sort_unstable();
            let mut renamed = BTreeMap::new();
            let mut taken = BTreeSet::new();
            for (_, from, to) in pairs.into_iter().rev() {
                if !renamed.contains_key(from) && taken.insert(to) {
                    renamed.insert(from, to);
                }
            }
            renamed
        };
        let renamed = Vec::from_iter(all.iter().map(renames));
        let mut first_seen = BTreeMap::new();
        let mut rebuilt = BTreeSet::new();
        for (own, renamed) in all.iter().zip(&renamed) {
            for (name, binary) in own {
                let name = *renamed.get(name).unwrap_or(name);
                if !first_seen.entry(name).or_insert(binary).shares_build(binary) {
                    rebuilt.insert(name);
                }
            }
        }
        let scripts = Vec::from_iter(profiles.iter().map(|profile| script_functions(profile)));
        let moved =
            scripts.iter().map(|own| moved_functions(own, &scripts[scripts.len() - 1])).collect();
        Self { profiles, renamed, moved, rebuilt }
    }

    /// Each pair of names that are taken for one binary, as the earlier and the later.
    pub fn renames(&self) -> BTreeSet<(&[u8], &[u8])> {
        self.renamed.iter().flatten().map(|(&from, &to)| (from, to)).collect()
    }

    pub fn binary(&self, run: usize, dso: DsoId) -> &'a [u8] {
        let dso = self.profiles[run].machine.symbols.dso(dso);
        let name = &dso.short_name[..];
        match dso.description.origin {
            Origin::Jit(_) => JIT,
            _ => self.renamed[run].get(name).copied().unwrap_or(name),
        }
    }

    pub fn function(&self, run: usize, frame: &Frame) -> Vec<u8> {
        let (profile, binary) = (self.profiles[run], self.binary(run, frame.dso));
        match frame.function {
            _ if frame.is_waker || !frame.is_nameless() => {
                let name = profile.frames.label(&profile.machine.symbols, frame);
                self.moved[run].get(&*name).cloned().unwrap_or_else(|| name.into())
            }
            Function::Nameless(start) if !self.rebuilt.contains(binary) => {
                nameless_function(binary, start)
            }
            _ => bracketed(binary).into(),
        }
    }

    /// A thread that is called after its program is renamed with it.
    pub fn thread(&self, run: usize, name: &[u8]) -> Vec<u8> {
        let as_comm = |file: &'a [u8]| &file[..file.len().min(COMM_BYTES)];
        let program = self.renamed[run].iter().find(|(from, _)| as_comm(from) == name);
        program.map_or(name, |(_, to)| as_comm(to)).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scripts_function_is_followed_to_another_folder_file_or_line() {
        let pairs = [
            ["f (old/a.py)", "f (new/a.py)"],
            ["f (old/b.py)", "f (new/b.py)"],
            ["g (old/v1.rb)", "g (new/v2.rb)"],
            ["run /old/app.js:9:1", "run /new/app.js:11:1"],
            ["run /old/app.js:20:1", "run /new/app.js:22:1"],
        ];
        let side = |index: usize, others: [&str; 2]| {
            pairs.map(|pair| pair[index]).into_iter().chain(others).map(Name::from).collect()
        };
        let moved = moved_functions(
            &side(0, ["h (x/c.py)", "gone (x/c.py)"]),
            &side(1, ["h (x/c.py)", "new (x/c.py)"]),
        );
        assert_eq!(moved, pairs.map(|[from, to]| (from.into(), to.into())).into());
    }
}
