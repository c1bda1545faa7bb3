//! Leaves frames out of a view's stacks, as `--hide`, `--root` and `--no-native` ask. A trim changes
//! no sample's weight: that of a hidden leaf goes to its nearest caller that is shown.

use anyhow::ensure;

use crate::format::Header;
use crate::format::attr::SampleType;
use crate::glob::Glob;
use crate::interpreter::is_own_code;
use crate::symbols::spelling::{spellings, without_types};
use crate::symbols::{DsoId, Origin, Place, SymbolId, Symbols};
use crate::text::bracketed;

/// The one frame of a stack whose frames are all hidden.
pub const ALL_HIDDEN: &str = "[hidden]";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trim {
    /// The patterns of `--hide`, each with its text.
    pub hidden: Vec<(String, Glob)>,
    /// The function at whose outermost call stacks begin. [`Self::filter`] drops the other stacks.
    pub root: Option<String>,
    /// Whether a runtime's own frames between two interpreted ones are left out.
    pub hides_runtime: bool,
}

/// Whose code a frame is in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Code {
    #[default]
    Native,
    Interpreted,
    /// A function that a JIT compiler has named.
    Compiled,
    /// JIT code without a name. Under an interpreted frame, that frame names it.
    Generated,
    /// A runtime's own machine code.
    Runtime,
}

/// What a trim needs to know of a frame.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traits {
    pub is_hidden: bool,
    is_root: bool,
    pub code: Code,
}

/// The function of a frame.
pub struct Function<'a> {
    pub dso: DsoId,
    /// `None` for code without a symbol, and for an inlined function.
    pub symbol: Option<SymbolId>,
    /// The raw name of an inlined function.
    pub inlined: Option<&'a [u8]>,
}

impl Trim {
    pub fn pattern(text: &str) -> Result<(String, Glob), &'static str> {
        if text.is_empty() {
            return Err("give a function's name, or a pattern such as 'tokio::*'");
        }
        // A name as it is shown can have brackets that are no pattern.
        let glob = Glob::new(text).or_else(|_| Glob::new(&text.replace('[', "\\[")))?;
        Ok((text.into(), glob))
    }

    /// Fails if the recording has no callers to give a hidden function's time to.
    pub fn check(&self, header: &Header) -> anyhow::Result<()> {
        ensure!(
            self.hidden.is_empty()
                || header.events.iter().any(|it| it.attr.samples(SampleType::CALLCHAIN)),
            "--hide needs stacks, and the samples have none; record with -g or --call-graph dwarf"
        );
        Ok(())
    }

    /// Whether it goes by functions' names.
    pub fn has_names(&self) -> bool {
        self.root.is_some() || !self.hidden.is_empty()
    }

    pub fn is_active(&self) -> bool {
        self.has_names() || self.hides_runtime
    }

    /// The filter that keeps the samples under the root. So the others are in the ledger, and a stack
    /// that is cut short is undecided.
    pub fn filter(&self) -> Option<String> {
        self.root.as_ref().map(|root| crate::filter::equality("stack", root.as_bytes()))
    }

    /// `shown` gives the frame's name in views, which matches like any other spelling.
    pub fn traits(
        &self,
        symbols: &Symbols,
        function: &Function,
        shown: impl FnOnce() -> Vec<u8>,
    ) -> Traits {
        let dso = symbols.dso(function.dso);
        let raw = function.inlined.or_else(|| Some(symbols.raw_name(function.symbol?)));
        let code = match dso.description.origin {
            Origin::Interpreted(_) => Code::Interpreted,
            Origin::Jit(_) if raw.is_some() => Code::Compiled,
            Origin::Jit(_) => Code::Generated,
            _ if is_own_code(&dso.short_name, raw.unwrap_or_default()) => Code::Runtime,
            _ => Code::Native,
        };
        if !self.has_names() {
            return Traits { code, ..Traits::default() };
        }
        let start = function.symbol.map(|it| Place { dso: it.dso, offset: it.range().start });
        let aliases = start.and_then(|start| symbols.symbols_at(start).ok()).unwrap_or_default();
        let raws = raw.into_iter().chain(aliases.iter().map(|&it| symbols.raw_name(it)));
        let mut names = Vec::from_iter(raws.flat_map(spellings));
        names.extend(raw.is_none().then(|| bracketed(&dso.short_name)));
        names.push(shown().into());
        let is_named = |text: &String| names.iter().any(|name| **name == *text.as_bytes());
        // `java.*` is meant for that package's methods, and not for all that return one of its types.
        let bare = raw.and_then(without_types);
        let has_types = |name: &[u8]| {
            bare.as_ref().is_some_and(|bare| name.contains(&b'(') && name != bare.as_bytes())
        };
        let hides = |(text, glob): &(String, Glob)| {
            let matches =
                |name: &[u8]| (text.contains('(') || !has_types(name)) && glob.matches(name);
            is_named(text) || names.iter().any(|name| matches(name))
        };
        let is_hidden = self.hidden.iter().any(hides);
        Traits { is_hidden, is_root: self.root.as_ref().is_some_and(is_named), code }
    }

    /// Trims the part of `stack` from `start` on, which is leaf first. Returns whether that now begins at
    /// the root, which is looked for only with `has_root`.
    pub fn apply<T: Copy>(
        &self,
        stack: &mut Vec<T>,
        start: usize,
        has_root: bool,
        traits: impl Fn(T) -> Traits,
    ) -> bool {
        let outermost = |stack: &[T], test: &dyn Fn(Traits) -> bool| {
            (start..stack.len()).rfind(|&at| test(traits(stack[at])))
        };
        let root = if has_root { outermost(stack, &|it| it.is_root) } else { None };
        stack.truncate(root.map_or(stack.len(), |root| root + 1));
        let is_script = |it: Traits| matches!(it.code, Code::Interpreted | Code::Compiled);
        let last_script = if self.hides_runtime { outermost(stack, &is_script) } else { None };
        // The code of the nearest callee that is part of a script.
        let mut callee = None;
        let mut kept = start;
        for at in start..stack.len() {
            let frame = traits(stack[at]);
            let is_runtime = match frame.code {
                Code::Runtime => callee.is_some(),
                Code::Generated => callee == Some(Code::Interpreted),
                _ => false,
            };
            callee = if is_script(frame) { Some(frame.code) } else { callee };
            if root == Some(at) || !(frame.is_hidden || is_runtime && Some(at) < last_script) {
                stack[kept] = stack[at];
                kept += 1;
            }
        }
        stack.truncate(kept);
        root.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A stack is written root first, with a letter for each frame: `R` is the root, `h` hidden, `i`
    /// interpreted, `c` compiled, `g` generated and `r` the runtime's.
    fn trimmed(stack: &str) -> String {
        let traits = |letter| Traits {
            is_hidden: letter == 'h',
            is_root: letter == 'R',
            code: match letter {
                'i' => Code::Interpreted,
                'c' => Code::Compiled,
                'g' => Code::Generated,
                'r' => Code::Runtime,
                _ => Code::Native,
            },
        };
        let mut frames = Vec::from_iter(stack.chars().rev());
        Trim { hides_runtime: true, ..Trim::default() }.apply(&mut frames, 0, true, traits);
        frames.into_iter().rev().collect()
    }

    #[test]
    fn only_the_runtimes_frames_between_two_of_a_script_go() {
        assert_eq!(trimmed("nrrirrnrgirrn"), "nrrinirrn");
        assert_eq!(trimmed("rcrgcg"), "rcgcg");
    }

    #[test]
    fn a_stack_begins_at_the_outermost_call_of_the_root() {
        assert_eq!(trimmed("irRrhiRh"), "RriR");
    }
}
