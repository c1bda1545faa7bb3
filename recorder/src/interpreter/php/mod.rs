//! Support for PHP. The walk over its frames is shared with the eBPF program, and is in
//! `recorder_common::interpreter::php`.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use recorder_common::interpreter::php::{BUILT_IN, Layout, Reader};
use recorder_common::interpreter::{Interpreter, Memory, Thread, runtime};

use super::frames::{self, CodeParts, utf8};
use super::{Build, FrameAccess, Runtime, exports};
use crate::format::interpreted::{Code, InterpretedStack};
use crate::format::until_nul;
use crate::symbols::image::Image;

/// Each version's layout, by the text that it compares with an extension's.
const LAYOUTS: [(&str, Layout); 4] = [
    ("API20210902,NTS\0", Layout { current_frame: 488, file: 144, unused: [0; 4] }),
    ("API20220829,NTS\0", Layout { current_frame: 488, file: 152, unused: [0; 4] }),
    ("API20240924,NTS\0", Layout { current_frame: 488, file: 168, unused: [0; 4] }),
    ("API20250925,NTS\0", Layout { current_frame: 512, file: 168, unused: [0; 4] }),
];

pub struct Php;

impl Runtime for Php {
    fn id(&self) -> u64 {
        runtime::PHP
    }

    fn name(&self) -> &'static str {
        "PHP"
    }

    fn supported_versions(&self) -> &'static str {
        "PHP 8.1, 8.2, 8.4 and 8.5 without thread safety"
    }

    fn recognize(&self, image: &Arc<Image>) -> Option<Build> {
        let [_, eval_loop, globals] =
            exports::find(image, ["zend_execute", "execute_ex", "executor_globals"])?;
        let (eval_loop, constants) = (eval_loop?, exports::section(image, ".rodata"));
        let access = || {
            let has = |text: &str| memchr::memmem::find(constants, text.as_bytes()).is_some();
            let &(_, layout) =
                LAYOUTS.iter().find(|it| has(it.0)).filter(|_| exports::is_native(image))?;
            let state_distance = globals?.address.wrapping_sub(eval_loop.address);
            Some(FrameAccess { state_distance, layout: zerocopy::transmute!(layout) })
        };
        let frame_access = access().ok_or_else(|| "this build of PHP".into());
        Some(Build { runtime: &Php, eval_loop: eval_loop.offsets(image)?, frame_access })
    }

    #[cfg(any(test, fuzzing))]
    fn layouts(&self) -> Vec<recorder_common::interpreter::Layout> {
        [LAYOUTS[1].1].map(|it| zerocopy::transmute!(it)).into()
    }

    fn decode_code(&self, bytes: &[u8]) -> Option<Arc<dyn Code>> {
        let CodeParts { header, name, file, tables: [_, class] } = CodeParts::of(bytes)?;
        // An anonymous class has its place after a NUL.
        let class = String::from_utf8_lossy(until_nul(class));
        let qualified = |name: String| match (&class[..], &name[..]) {
            (_, "") => "{main}".into(),
            ("", _) => name,
            _ => format!("{class}::{name}"),
        };
        let file = if header.format == BUILT_IN {
            Some("built-in".into())
        } else {
            utf8(file, header.file)
        };
        Some(Arc::new(Function {
            fingerprint: header.fingerprint,
            name: utf8(name, header.name).map(qualified),
            file,
        }))
    }

    fn read_frames(
        &self,
        memory: &dyn Memory,
        interpreter: &Interpreter,
        thread: Thread,
    ) -> InterpretedStack {
        frames::read::<Reader>(self, memory, interpreter, thread)
    }
}

#[derive(Debug)]
struct Function {
    fingerprint: u64,
    name: Option<String>,
    file: Option<String>,
}

impl Code for Function {
    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    fn file(&self) -> Option<&str> {
        self.file.as_deref()
    }

    /// The reader gives the line itself.
    fn line_at(&self, line: u64) -> Option<u32> {
        Some(line as u32).filter(|&line| line != 0)
    }
}
