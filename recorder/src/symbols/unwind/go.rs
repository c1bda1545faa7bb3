//! Go's frames. Its unwind tables give only their sizes, and are wrong where the runtime changes
//! stacks. Its frame pointers are right there, but skip the caller of a function without a frame.

use super::rule::{Architecture, Formula, Kind, Recipe, Rule};

fn in_runtime(name: &[u8]) -> Option<&str> {
    Some(str::from_utf8(name).ok()?.strip_prefix("runtime.")?.trim_end_matches(".abi0"))
}

/// Where goroutines and threads start, and where the runtime leaves a goroutine behind.
fn is_entry_point(name: &[u8]) -> bool {
    matches!(in_runtime(name), Some("goexit" | "mstart" | "rt0_go" | "mcall" | "morestack"))
}

/// A stack is whole in these, though it may go on: a new thread has no caller in `clone`, and the
/// runtime reuses the frame of the caller of `mstart0`.
pub fn starts_threads(name: &[u8]) -> bool {
    matches!(in_runtime(name), Some("clone" | "mstart0"))
}

/// What the unwind tables would say of a function that has moved the stack pointer by so much.
pub fn with_frame(architecture: &Architecture, frame_bytes: u32) -> Rule {
    let (mut rule, bytes) = (Rule::stub(architecture), i64::from(frame_bytes));
    if let Formula::FromRegister(_, offset) = &mut rule.frame {
        *offset += bytes;
    }
    // The link register is saved at the bottom of a frame.
    if architecture.link_register.is_some() && bytes > 0 {
        rule.return_address = Recipe::SavedAt(Formula::FromFrame(-bytes));
    }
    rule
}

/// `described` is what the unwind tables say, and `name` is that of the function.
pub fn rule(
    architecture: &Architecture,
    described: Option<Rule>,
    is_interrupted: bool,
    name: &[u8],
) -> Rule {
    if is_entry_point(name) {
        return Rule::outermost(architecture);
    }
    let by_frame_pointer = Rule::frame_pointer(architecture, Kind::GoFramePointer);
    let Some(mut rule) = described else { return by_frame_pointer };
    if misleads(name) {
        return by_frame_pointer;
    }
    let Formula::FromRegister(_, frame_bytes @ 16..) = rule.frame else { return rule };
    if !is_interrupted {
        return by_frame_pointer;
    }
    // It may not have set its own frame pointer yet, and assembly code uses that for other things.
    let slot = architecture.kind.choose(16, frame_bytes as u64 + 8) as i64;
    rule.saved.push((architecture.frame_pointer, Recipe::SavedAt(Formula::FromFrame(-slot))));
    rule
}

/// Whether a function changes stacks, or has its frame set up by its caller.
fn misleads(name: &[u8]) -> bool {
    let functions = ["systemstack", "asmcgocall", "nanotime1", "walltime", "duffzero", "duffcopy"];
    name == b"time.now" || in_runtime(name).is_some_and(|name| functions.contains(&name))
}
