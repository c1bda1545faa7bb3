//! Recognizes CPython binaries, and finds the memory layout of each build.

use recorder_common::interpreter::python::Layout;

use super::Python;
use crate::interpreter::exports::{self, Symbol};
use crate::interpreter::{Build, FrameAccess};
use crate::symbols::image::Image;

/// The release level in `Py_Version` that is not an alpha, a beta or a release candidate.
const FINAL_RELEASE: u64 = 0xf;

pub const PYTHON_3_9: Layout = Layout {
    minor: 9,
    first_interpreter: 32,
    next_interpreter: 0,
    first_thread: 8,
    thread_id: 176,
    activation: 0,
    current_frame: 24,
    code: 32,
    caller: 24,
    instruction: 104,
    owner: 0,
    entry_flag: 0,
    first_line: 40,
    name: 112,
    file: 104,
    lines: 120,
    code_size: 176,
    ascii_text: 48,
    wide_text: 72,
};

const PYTHON_3_10: Layout = Layout { minor: 10, instruction: 96, ..PYTHON_3_9 };

pub const PYTHON_3_11: Layout = Layout {
    minor: 11,
    first_interpreter: 40,
    first_thread: 16,
    thread_id: 152,
    activation: 56,
    current_frame: 8,
    caller: 48,
    instruction: 56,
    entry_flag: 68,
    first_line: 72,
    name: 128,
    file: 112,
    lines: 136,
    code_size: 184,
    ..PYTHON_3_10
};

pub const PYTHON_3_12: Layout = Layout {
    minor: 12,
    first_thread: 72,
    thread_id: 136,
    current_frame: 0,
    code: 0,
    caller: 8,
    owner: 70,
    entry_flag: 0,
    first_line: 68,
    code_size: 192,
    ascii_text: 40,
    wide_text: 56,
    ..PYTHON_3_11
};

/// From 3.13 on, the offsets of the interpreter and thread lists are read from the binary's
/// `_Py_DebugOffsets`.
const PYTHON_3_13: Layout = Layout {
    minor: 13,
    thread_id: 152,
    activation: 0,
    current_frame: 72,
    code_size: 200,
    ..PYTHON_3_12
};

const PYTHON_3_14: Layout = Layout { minor: 14, owner: 74, code_size: 208, ..PYTHON_3_13 };

pub const PYTHON_3_15: Layout = Layout { minor: 15, thread_id: 176, ..PYTHON_3_14 };

pub fn recognize(image: &Image) -> Option<Build> {
    let names = [
        "_PyEval_EvalFrameDefault",
        "_PyRuntime",
        "PyCode_Type",
        "Py_Version",
        "PyIter_Send",
        "PyFrame_GetCode",
    ];
    let Some([Some(eval_loop), runtime, code_type, version, since_3_10, since_3_9]) =
        exports::find(image, names)
    else {
        return recognize_unreadable(image);
    };
    let word =
        |symbol: Option<Symbol>, offset| symbol?.bytes(image, offset).map(u64::from_le_bytes);
    // Before 3.11 no variable has the version, but each has new functions.
    let version = word(version, 0).map(|version| version as u32);
    let version = version.or(since_3_10.map(|_| 0x030a_00f0)).or(since_3_9.map(|_| 0x0309_00f0));
    let access = |version: u32| {
        let layout = layout(version.into(), |at| word(runtime, at), word(code_type, 32))?;
        let state_distance = runtime?.address.wrapping_sub(eval_loop.address);
        exports::is_native(image)
            .then(|| FrameAccess { state_distance, layout: zerocopy::transmute!(layout) })
    };
    let frame_access = version.ok_or("a Python before 3.9".into()).and_then(|version| {
        let [major, minor, ..] = version.to_be_bytes();
        access(version).ok_or_else(|| format!("this build of Python {major}.{minor}"))
    });
    Some(Build { runtime: &Python, eval_loop: eval_loop.offsets(image)?, frame_access })
}

fn recognize_unreadable(image: &Image) -> Option<Build> {
    let what = if image.has_section(".PyRuntime") {
        "a stripped Python that exports no symbols"
    } else {
        exports::find(image, ["PyEval_EvalFrameEx"]).map(|_| "a Python before 3.9")?
    };
    Some(Build {
        runtime: &Python,
        eval_loop: exports::start_of_code(image)?,
        frame_access: Err(what.into()),
    })
}

/// The layout of a supported build. `runtime` reads the word at an offset in `_PyRuntime`.
/// `code_size`, the size of a code object, rules out builds with larger objects, such as those
/// without the GIL.
fn layout(
    version: u64,
    runtime: impl Fn(u64) -> Option<u64>,
    code_size: Option<u64>,
) -> Option<Layout> {
    let from_debug_offsets = |layout: Layout, current_frame_at: u64, thread_id_at: u64| {
        let offset = |at| u32::try_from(runtime(at)?).ok();
        let is_as_expected = runtime(0)? == u64::from_le_bytes(*b"xdebugpy")
            && runtime(current_frame_at)? == u64::from(layout.current_frame)
            && runtime(thread_id_at)? == u64::from(layout.thread_id);
        let (first_interpreter, next_interpreter) = (offset(40)?, offset(64)?);
        let first_thread = offset(72)?;
        is_as_expected.then_some(Layout {
            first_interpreter,
            next_interpreter,
            first_thread,
            ..layout
        })
    };
    let layout = match version >> 16 {
        0x0309 => PYTHON_3_9,
        0x030a => PYTHON_3_10,
        0x030b => PYTHON_3_11,
        0x030c => PYTHON_3_12,
        0x030d => from_debug_offsets(PYTHON_3_13, 184, 192)?,
        0x030e => from_debug_offsets(PYTHON_3_14, 208, 216)?,
        0x030f => from_debug_offsets(PYTHON_3_15, 208, 240)?,
        _ => return None,
    };
    (version >> 4 & 0xf == FINAL_RELEASE && code_size? == u64::from(layout.code_size))
        .then_some(layout)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_final_releases_of_the_known_versions_with_objects_of_the_known_size_are_read() {
        let of = |version, size| layout(version, |_| None, Some(size));
        assert_eq!(of(0x030b_02f0, 184), Some(PYTHON_3_11));
        let others =
            [(0x030b_00b1, 184), (0x030b_02f0, 200), (0x030d_00f0, 200), (0x0310_00f0, 208)];
        assert_eq!(others.map(|(version, size)| of(version, size)), [None; 4]);
    }
}
