//! `--filter-file`: a filter on each line, all of which must hold.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::format::note::MAX_TEXT_BYTES;

pub fn read_file(path: &Path) -> Result<Vec<String>> {
    let text = read_text(path)
        .with_context(|| format!("--filter-file: cannot read {}", path.display()))?;
    Ok(filters_in(&text))
}

fn read_text(path: &Path) -> Result<String> {
    // A FIFO must not hold up the recording that reads it.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    ensure!(file.metadata()?.is_file(), "it is no regular file; write the filter to one");
    let mut bytes = Vec::new();
    file.take(MAX_TEXT_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() <= MAX_TEXT_BYTES,
        "it is over {} KiB long; shorten it",
        MAX_TEXT_BYTES >> 10
    );
    String::from_utf8(bytes).ok().context("it is not UTF-8; save it as that")
}

fn filters_in(text: &str) -> Vec<String> {
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_blank_lines_and_what_editors_add_are_no_filters() {
        let text = "\u{feff}# servers\r\n\r\n  comm == \"#1\" \r\n\t# uid == 0\ncpu < 4";
        assert_eq!(filters_in(text), ["comm == \"#1\"", "cpu < 4"]);
    }
}
