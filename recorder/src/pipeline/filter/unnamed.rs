//! Knows the native functions that run an interpreter's frames. Where those frames are not read, such a
//! function hides callers that a `stack` test could name.

use std::ops::Range;

/// Those of the runtimes whose frames can be read.
const READABLE: [&str; 6] = [
    "_PyEval_EvalFrameDefault",
    "PyEval_EvalFrameEx",
    "rb_vm_exec",
    "execute_ex",
    "Builtins_InterpreterEntryTrampoline",
    // In a JVM's map.
    "Interpreter",
];

const UNREADABLE: [&str; 7] = [
    "Perl_runops_standard",
    "perl_run",
    "luaV_execute",
    "lua_pcall",
    "lua_pcallk",
    "lua_resume",
    "TclNRRunCallbacks",
];

/// From 3.3 on, a stripped Ruby has no symbol for its eval loop. So all of a binary with this one counts.
const IN_RUBY: &str = "ruby_run_node";

pub struct EvalLoop {
    pub offsets: Range<u64>,
    pub is_readable: bool,
}

impl EvalLoop {
    /// The eval loop that a function stands for, if any. A clone, such as `.cold`, counts too.
    pub fn of(raw_name: &[u8], offsets: Range<u64>) -> Option<Self> {
        let is = |name: &&str| {
            raw_name
                .strip_prefix(name.as_bytes())
                .is_some_and(|rest| matches!(rest, [] | [b'.', ..]))
        };
        let offsets = if is(&IN_RUBY) { 0..u64::MAX } else { offsets };
        let is_readable = is(&IN_RUBY) || READABLE.iter().any(is);
        (is_readable || UNREADABLE.iter().any(is)).then_some(Self { offsets, is_readable })
    }
}
