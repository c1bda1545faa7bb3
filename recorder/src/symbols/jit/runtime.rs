//! The known runtimes with a JIT compiler, and how to make each write a map or a dump.

use std::borrow::Cow;

use object::{Object, ObjectSymbol};

use crate::symbols::image::{Image, MAX_SEARCHED_SYMBOLS};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    Node,
    Java,
    DotNet,
    Wasmtime,
    Erlang,
    Ruby,
}

impl Runtime {
    /// Recognizes a runtime by the file name of a mapped binary.
    pub fn of_binary(path: &[u8]) -> Option<Self> {
        let name = path.rsplit(|&byte| byte == b'/').next()?;
        let stem = name.split(|byte| b"-. ".contains(byte)).next()?;
        Some(match stem {
            b"node" | b"nodejs" | b"libnode" => Self::Node,
            b"libjvm" => Self::Java,
            b"libcoreclr" => Self::DotNet,
            b"wasmtime" => Self::Wasmtime,
            b"beam" => Self::Erlang,
            b"ruby" | b"libruby" => Self::Ruby,
            _ => return None,
        })
    }

    /// Recognizes Node by a function that it always exports for its add-ons, since Node is shipped
    /// under many file names.
    pub fn of_image(image: &Image) -> Option<Self> {
        let elf = image.elf()?;
        let mut symbols = elf.dynamic_symbols().take(MAX_SEARCHED_SYMBOLS);
        symbols
            .any(|it| !it.is_undefined() && it.name_bytes() == Ok(b"node_module_register"))
            .then_some(Self::Node)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Node => "Node",
            Self::Java => "Java",
            Self::DotNet => ".NET",
            Self::Wasmtime => "wasmtime",
            Self::Erlang => "Erlang",
            Self::Ruby => "Ruby",
        }
    }

    /// HotSpot does so only with a flag, and Ruby's YJIT likewise.
    pub fn keeps_frame_pointers(self) -> bool {
        !matches!(self, Self::Java | Self::Ruby)
    }

    /// Advice for the user on how to get names for this runtime's JIT code.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::Node => {
                "record the command with --runtimes, or start node with \
                 --perf-basic-prof-only-functions --interpreted-frames-native-stack"
            }
            Self::Java => {
                "use JDK 17, 21 or 25, and record with --runtimes, without -g or --keep-stacks"
            }
            Self::DotNet => "start it with DOTNET_PerfMapEnabled=1",
            Self::Wasmtime => "start it with --profile=jitdump",
            Self::Erlang => "start it with +JPperf true",
            Self::Ruby => "start it with --yjit-perf",
        }
    }

    /// Returns a name that stays the same when the function is recompiled. V8 prefixes each name
    /// with its kind and tier, as in `JS:*handle /srv/app.js:12:3`.
    pub fn stable_name(self, name: &[u8]) -> Cow<'_, [u8]> {
        match without_v8_tier(name).filter(|_| self == Self::Node) {
            Some(place @ [b' ', ..]) => [b"(anonymous)", place].concat().into(),
            rest => rest.unwrap_or(name).into(),
        }
    }
}

/// Notices `--interpreted-frames-native-stack` in V8's map, which then lists an interpreted function twice
/// in a row: its own trampoline, and its bytecode.
#[derive(Default)]
pub struct Trampolines {
    pub were_seen: bool,
    last_name: Vec<u8>,
}

impl Trampolines {
    pub fn note(&mut self, name: &[u8]) {
        if !self.were_seen {
            self.were_seen = name == self.last_name && memchr::memmem::find(name, b":~").is_some();
            name.clone_into(&mut self.last_name);
        }
    }
}

/// Strips the kind and tier from V8's name of a function. `None` for any other name.
pub fn without_v8_tier(name: &[u8]) -> Option<&[u8]> {
    const KINDS: [&str; 6] =
        ["JS:", "Function:", "LazyCompile:", "InterpretedFunction:", "Script:", "Eval:"];
    let rest = KINDS.into_iter().find_map(|kind| name.strip_prefix(kind.as_bytes()))?;
    // An `o` before the tier marks a loop that was compiled as it ran.
    let rest = if let [b'o', b'+' | b'*' | b'^', ..] = rest { &rest[1..] } else { rest };
    // An apostrophe after the tier marks code that is specialised for one closure.
    let ([b'~' | b'^' | b'+' | b'*', b'\'', rest @ ..]
    | [b'~' | b'^' | b'+' | b'*', rest @ ..]
    | rest) = rest;
    Some(rest).filter(|rest| !rest.starts_with(b":"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_runtime_is_recognized_by_its_binary_even_if_that_is_deleted() {
        let paths = [
            "/usr/bin/node (deleted)",
            "/lib/libnode.so.108",
            "/j/libjvm.so",
            "/bin/node_exporter",
        ];
        let found = paths.map(|path| Runtime::of_binary(path.as_bytes()));
        assert_eq!(found, [Some(Runtime::Node), Some(Runtime::Node), Some(Runtime::Java), None]);
    }

    #[test]
    fn every_tier_of_a_function_has_one_name() {
        let stable = |name: &str| Runtime::Node.stable_name(name.as_bytes()).into_owned();
        for tier in
            ["JS:~", "JS:^", "JS:+'", "JS:*", "JS:o*", "JS:o+'", "LazyCompile:*", "Function:"]
        {
            assert_eq!(stable(&format!("{tier}hot /a.js:1:13")), b"hot /a.js:1:13");
        }
        assert_eq!(stable("JS:~ /a.js:3:4"), b"(anonymous) /a.js:3:4");
        assert_eq!(stable("RegExp:a+b"), b"RegExp:a+b");
        assert_eq!(stable("Script::run"), b"Script::run");
    }
}
