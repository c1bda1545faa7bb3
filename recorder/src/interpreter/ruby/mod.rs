//! Support for CRuby. The walk over a thread's frames is shared with the eBPF program, and is in
//! `recorder_common::interpreter::ruby`.

mod code;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use recorder_common::interpreter::ruby::{Layout, Reader};
use recorder_common::interpreter::{Interpreter, Memory, Thread, runtime};
use recorder_common::kernel::Architecture;

use super::exports::{self, Symbol};
use super::{Build, FrameAccess, Runtime, frames};
use crate::format::interpreted::{Code, InterpretedStack};
use crate::symbols::image::Image;
use crate::symbols::sites::last_tail_callee;

const RUBY_3_1: Layout = Layout {
    slot_step: if matches!(Architecture::NATIVE, Architecture::X86_64) { -8 } else { 8 },
    frame_bytes: 64,
    context: 40,
    lines: 120,
    has_length_in_flags: 1,
    unused: [0; 3],
};
const RUBY_3_2: Layout = Layout { context: 48, lines: 112, has_length_in_flags: 0, ..RUBY_3_1 };
const RUBY_3_3: Layout = Layout { frame_bytes: 56, ..RUBY_3_2 };

pub struct Ruby;

impl Runtime for Ruby {
    fn id(&self) -> u64 {
        runtime::RUBY
    }

    fn name(&self) -> &'static str {
        "Ruby"
    }

    fn supported_versions(&self) -> &'static str {
        "CRuby 3.1 to 4.0"
    }

    fn recognize(&self, image: &Arc<Image>) -> Option<Build> {
        let [eval, version, eval_loop] =
            exports::find(image, ["rb_iseq_eval", "ruby_api_version", "rb_vm_exec"])?;
        let number = |index: u64| version?.bytes(image, 4 * index).map(u32::from_le_bytes);
        let (major, minor) = (number(0)?, number(1)?);
        let layout = match (major, minor) {
            (3, 1) => Some(RUBY_3_1),
            (3, 2) => Some(RUBY_3_2),
            (3, 3 | 4) | (4, 0) => Some(RUBY_3_3),
            _ => None,
        };
        let access = |layout: Layout| FrameAccess {
            state_distance: 0,
            layout: zerocopy::transmute!(layout),
        };
        // From 3.3 on the eval loop is not exported, but this function ends with a jump to it.
        let by_jump = || last_tail_callee(image, &eval?.offsets(image)?);
        let eval_loop = eval_loop.and_then(|it: Symbol| it.offsets(image)).or_else(by_jump);
        Some(Build {
            runtime: &Ruby,
            eval_loop: eval_loop.or_else(|| exports::start_of_code(image))?,
            frame_access: (layout.filter(|_| exports::is_native(image)).map(access))
                .ok_or_else(|| format!("this build of Ruby {major}.{minor}")),
        })
    }

    #[cfg(any(test, fuzzing))]
    fn layouts(&self) -> Vec<recorder_common::interpreter::Layout> {
        [RUBY_3_1, RUBY_3_3].map(|it| zerocopy::transmute!(it)).into()
    }

    fn decode_code(&self, bytes: &[u8]) -> Option<Arc<dyn Code>> {
        code::decode(bytes)
    }

    fn read_frames(
        &self,
        memory: &dyn Memory,
        interpreter: &Interpreter,
        thread: Thread,
    ) -> InterpretedStack {
        frames::read::<Reader>(self, memory, interpreter, thread)
    }

    fn splits_stacks(&self) -> bool {
        true
    }

    fn delegates_loop(&self) -> bool {
        true
    }
}
