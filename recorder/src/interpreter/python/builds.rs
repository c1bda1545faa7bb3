//! Recognizes CPython binaries, and finds the memory layout of each build.

use object::{Object, ObjectSymbol};
use recorder_common::interpreter::python::Layout;
use recorder_common::kernel::Architecture;

use super::Python;
use crate::interpreter::{Build, FrameAccess};
use crate::symbols::image::{Image, MAX_SEARCHED_SYMBOLS};

/// The release level in `Py_Version` that is not an alpha, a beta or a release candidate.
const FINAL_RELEASE: u64 = 0xf;

const PYTHON_3_11: Layout = Layout {
    first_interpreter: 40,
    next_interpreter: 0,
    first_thread: 16,
    thread_id: 152,
    activation: 56,
    current_frame: 8,
    code: 32,
    caller: 48,
    owner: 0,
    entry_flag: 68,
    first_line: 72,
    instructions: 184,
    ascii_text: 48,
    wide_text: 72,
};

pub const PYTHON_3_12: Layout = Layout {
    first_thread: 72,
    thread_id: 136,
    current_frame: 0,
    code: 0,
    caller: 8,
    owner: 70,
    entry_flag: 0,
    first_line: 68,
    instructions: 192,
    ascii_text: 40,
    wide_text: 56,
    ..PYTHON_3_11
};

/// From 3.13 on, the offsets of the interpreter and thread lists are read from the binary's
/// `_Py_DebugOffsets`.
const PYTHON_3_13: Layout =
    Layout { thread_id: 152, activation: 0, current_frame: 72, instructions: 200, ..PYTHON_3_12 };

const PYTHON_3_14: Layout = Layout { owner: 74, instructions: 208, ..PYTHON_3_13 };

pub fn recognize(image: &Image) -> Option<Build> {
    const WANTED: [&str; 5] = [
        "_PyEval_EvalFrameDefault",
        "PyEval_EvalFrameEx",
        "_PyRuntime",
        "PyCode_Type",
        "Py_Version",
    ];
    let elf = image.elf()?;
    let mut found = [None; WANTED.len()];
    for symbol in elf.dynamic_symbols().take(MAX_SEARCHED_SYMBOLS).filter(|it| !it.is_undefined()) {
        if let Some(index) = WANTED.iter().position(|&name| symbol.name() == Ok(name)) {
            found[index] = Some((symbol.address(), symbol.size()));
        }
    }
    let (address, len) = found[0].or(found[1])?;
    let start = image.offset_of(address)?;
    let [_, _, runtime, code_type, version] = found.map(|it| it.map(|(address, _)| address));
    let is_native = elf.is_64() && image.architecture() == Some(Architecture::NATIVE);
    let word = |address: Option<u64>, offset: u64| {
        let at = image.offset_of(address?.checked_add(offset)?)? as usize;
        Some(u64::from_le_bytes(*image.bytes().get(at..)?.first_chunk()?))
    };
    let reading = match word(version, 0).map(|version| version as u32) {
        None => Err("a Python before 3.11".into()),
        Some(version) => layout(version.into(), |at| word(runtime, at), word(code_type, 32))
            .and_then(|layout| {
                if !is_native {
                    return None;
                }
                Some(FrameAccess {
                    state_distance: runtime?.wrapping_sub(address),
                    layout: zerocopy::transmute!(layout),
                })
            })
            .ok_or_else(|| {
                let [major, minor, patch, _] = version.to_be_bytes();
                format!("this build of Python {major}.{minor}.{patch}")
            }),
    };
    Some(Build {
        runtime: &Python,
        eval_loop: start..start.saturating_add(len),
        frame_access: reading,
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
    let from_debug_offsets = |layout: Layout, current_frame_at: u64| {
        let offset = |at| u32::try_from(runtime(at)?).ok();
        let is_as_expected = runtime(0)? == u64::from_le_bytes(*b"xdebugpy")
            && runtime(current_frame_at)? == u64::from(layout.current_frame)
            && runtime(current_frame_at + 8)? == u64::from(layout.thread_id);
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
        0x030b => PYTHON_3_11,
        0x030c => PYTHON_3_12,
        0x030d => from_debug_offsets(PYTHON_3_13, 184)?,
        0x030e => from_debug_offsets(PYTHON_3_14, 208)?,
        _ => return None,
    };
    (version >> 4 & 0xf == FINAL_RELEASE && code_size? == u64::from(layout.instructions))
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
            [(0x030b_00b1, 184), (0x030b_02f0, 200), (0x030d_00f0, 200), (0x030f_00f0, 208)];
        assert_eq!(others.map(|(version, size)| of(version, size)), [None; 4]);
    }
}
