//! Unwind rules for Go. Go's unwind tables give only frame sizes, and are wrong where the runtime
//! switches stacks. Its frame pointers are right there, but skip the caller of a function that has
//! no frame. So the two are combined.

use super::rule::{Architecture, Formula, Kind, Recovery, Rule};

fn in_runtime(name: &[u8]) -> Option<&str> {
    Some(str::from_utf8(name).ok()?.strip_prefix("runtime.")?.trim_end_matches(".abi0"))
}

/// Whether a function starts a goroutine or a thread, or switches away from a goroutine's stack.
fn is_outermost(name: &[u8]) -> bool {
    matches!(in_runtime(name), Some("goexit" | "mstart" | "rt0_go" | "mcall" | "morestack"))
}

/// Whether a stack that reaches this function is complete, although it may have more frames. A new
/// thread has no caller in `clone`, and the runtime reuses the frame of `mstart0`'s caller.
pub fn starts_threads(name: &[u8]) -> bool {
    matches!(in_runtime(name), Some("clone" | "mstart0"))
}

/// The rule that the unwind tables would give for a function that has moved the stack pointer by
/// `frame_bytes`.
pub fn with_frame(architecture: &Architecture, frame_bytes: u32) -> Rule {
    let mut rule = Rule::stub(architecture);
    let bytes = i64::from(frame_bytes);
    if let Formula::FromRegister(_, offset) = &mut rule.frame {
        *offset += bytes;
    }
    // The link register is saved at the bottom of a frame.
    if architecture.link_register.is_some() && bytes > 0 {
        rule.return_address = Recovery::SavedAt(Formula::FromFrame(-bytes));
    }
    rule
}

/// Chooses between `described`, the rule from the unwind tables, and the frame pointer. `name` is
/// the function's name.
pub fn rule(
    architecture: &Architecture,
    described: Option<Rule>,
    is_interrupted: bool,
    name: &[u8],
) -> Rule {
    if is_outermost(name) {
        return Rule::outermost(architecture);
    }
    let by_frame_pointer = Rule::frame_pointer(architecture, Kind::GoFramePointer);
    let Some(mut rule) = described else { return by_frame_pointer };
    if has_wrong_table(name) {
        return by_frame_pointer;
    }
    let Formula::FromRegister(_, frame_bytes @ 16..) = rule.frame else { return rule };
    if !is_interrupted {
        return by_frame_pointer;
    }
    // An interrupted function may not have set its frame pointer yet, and assembly code uses that
    // register for other things. So use the tables, and restore the caller's frame pointer from its
    // slot.
    let slot = architecture.kind.choose(16, frame_bytes as u64 + 8) as i64;
    rule.saved.push((architecture.frame_pointer, Recovery::SavedAt(Formula::FromFrame(-slot))));
    rule
}

/// Whether a function's unwind table is wrong, because the function switches stacks or its caller
/// sets up its frame.
fn has_wrong_table(name: &[u8]) -> bool {
    let functions = ["systemstack", "asmcgocall", "nanotime1", "walltime", "duffzero", "duffcopy"];
    name == b"time.now" || in_runtime(name).is_some_and(|name| functions.contains(&name))
}
