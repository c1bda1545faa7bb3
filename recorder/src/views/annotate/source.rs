//! The text of source lines, for those files that are on this machine.

use std::io::Read;
use std::path::Path;

use foldhash::HashMap;

use crate::symbols::SourceLine;
use crate::symbols::image::open_regular;
use crate::text::printable;

const MAX_SOURCE_BYTES: u64 = 32 << 20;

#[derive(Default)]
pub struct SourceFiles(HashMap<String, Vec<u8>>);

impl SourceFiles {
    /// `file.c:12  text`, without the text if it cannot be had.
    pub fn describe(&mut self, line: &SourceLine) -> String {
        let file = self.0.entry(line.file.clone()).or_insert_with(|| {
            let mut bytes = Vec::new();
            let _ = open_regular(Path::new(&line.file))
                .and_then(|file| file.take(MAX_SOURCE_BYTES).read_to_end(&mut bytes));
            bytes
        });
        let text = line
            .line
            .checked_sub(1)
            .and_then(|index| file.split(|&byte| byte == b'\n').nth(index as usize));
        let text: Vec<_> = text
            .unwrap_or_default()
            .trim_ascii()
            .iter()
            .map(|&byte| if byte == b'\t' { b' ' } else { byte })
            .collect();
        format!("{}  {}", printable(line.short().as_bytes()), printable(&text)).trim_end().into()
    }
}
