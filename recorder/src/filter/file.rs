//! Reads a `--filter-file`. It has one filter per line, and a sample must satisfy them all.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::format::note::MAX_TEXT_BYTES;
use crate::text_file;

/// Every character that Unicode counts as a line break. If one were missing here, a comment that
/// ends with it would swallow the filters after it.
const LINE_ENDS: [char; 7] = ['\n', '\r', '\x0b', '\x0c', '\u{85}', '\u{2028}', '\u{2029}'];

pub fn read_file(path: &Path) -> Result<Vec<String>> {
    let text = read_text(path)
        .with_context(|| format!("--filter-file: cannot read {}", path.display()))?;
    Ok(filters_in(&text))
}

fn read_text(path: &Path) -> Result<String> {
    // Opening a FIFO must not block the recording.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    ensure!(file.metadata()?.is_file(), "it is no regular file; write the filter to one");
    text_file::read(file, MAX_TEXT_BYTES)
}

fn filters_in(text: &str) -> Vec<String> {
    let lines = text.split(LINE_ENDS).map(str::trim);
    lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_and_blank_lines_are_skipped_with_any_line_ending() {
        let text = "# servers\n\n  comm == \"#1\" \n\t# uid == 0\ncpu < 4";
        for end in ["\n", "\r\n", "\r", "\u{85}", "\u{2028}"] {
            assert_eq!(filters_in(&text.replace('\n', end)), ["comm == \"#1\"", "cpu < 4"]);
        }
    }
}
